from torch import Tensor

from capsule_zoo import Squash


class IdentitySquash(Squash):
    """Leave capsules as they are: the control for any squash.

    ``v = s``. Lengths are unbounded, so it needs the ``cross-entropy`` loss.
    """

    bounded = False

    def forward(self, poses: Tensor) -> Tensor:
        return poses
