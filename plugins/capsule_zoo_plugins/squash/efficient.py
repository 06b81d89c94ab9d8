import torch
from torch import Tensor

from capsule_zoo import Squash
from capsule_zoo.functional import length


class EfficientSquash(Squash):
    """An exponential squash that is linear near zero, so weak signals survive stacked layers.

    ``v = (1 - exp(-n)) s / n`` with ``n = |s|``. Mazzia, Salvetti and Chiaberge (2021),
    arXiv:2101.12491.
    """

    def forward(self, poses: Tensor) -> Tensor:
        n = length(poses, keepdim=True)
        return (poses * (-torch.expm1(-n) / n)).to(poses.dtype)
