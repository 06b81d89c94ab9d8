from torch import Tensor

from capsule_zoo import Squash
from capsule_zoo.functional import length


class UnitSquash(Squash):
    """Keep only the direction: every capsule gets length 1, and a zero capsule stays zero.

    ``v = s / |s|``. Lengths cannot serve as scores, so it needs the ``cross-entropy`` loss.
    """

    bounded = False

    def forward(self, poses: Tensor) -> Tensor:
        return (poses / length(poses, keepdim=True)).to(poses.dtype)
