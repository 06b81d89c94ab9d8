from torch import Tensor

from capsule_zoo import Squash
from capsule_zoo.functional import length


class StandardSquash(Squash):
    """The original squash: short capsules shrink quadratically, long ones approach length 1.

    ``v = s n / (1 + n^2)`` with ``n = |s|``. Eq. 1 of Sabour, Frosst and Hinton (2017),
    arXiv:1710.09829.
    """

    def forward(self, poses: Tensor) -> Tensor:
        n = length(poses, keepdim=True)
        return (poses * (n / (1 + n * n))).to(poses.dtype)
