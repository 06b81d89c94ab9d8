from torch import Tensor

from capsule_zoo import Squash
from capsule_zoo.functional import length


class HalfSquash(Squash):
    """The original squash with 0.5 in place of 1, so that short capsules shrink half as much.

    ``v = s n / (0.5 + n^2)`` with ``n = |s|``. A variant of Eq. 1 of Sabour, Frosst and Hinton
    (2017), arXiv:1710.09829.
    """

    def forward(self, poses: Tensor) -> Tensor:
        n = length(poses, keepdim=True)
        return (poses * (n / (0.5 + n.square()))).to(poses.dtype)
