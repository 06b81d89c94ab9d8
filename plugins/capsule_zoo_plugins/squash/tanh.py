from torch import Tensor

from capsule_zoo import Squash
from capsule_zoo.functional import length


class TanhSquash(Squash):
    """A squash that is linear near zero and saturates sooner than the others.

    ``v = tanh(n) s / n`` with ``n = |s|``. It has not been checked against a published source.
    """

    def forward(self, poses: Tensor) -> Tensor:
        n = length(poses, keepdim=True)
        return (poses * (n.tanh() / n)).to(poses.dtype)
