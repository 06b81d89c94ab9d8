"""The built-in squashes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Squash
from capsule_zoo.functional import Curve, widened


class StandardSquash(Squash):
    """The original squash: short capsules shrink quadratically, long ones approach length 1.

    ``v = s n / (1 + n^2)`` with ``n = |s|``. Eq. 1 of Sabour, Frosst and Hinton (2017),
    arXiv:1710.09829.
    """

    curve = Curve("rational")


class HalfSquash(Squash):
    """The original squash with 0.5 in place of 1, so that short capsules shrink half as much.

    ``v = s n / (0.5 + n^2)`` with ``n = |s|``. A variant of Eq. 1 of Sabour, Frosst and Hinton
    (2017), arXiv:1710.09829.
    """

    curve = Curve("rational", knee=0.5)


class EfficientSquash(Squash):
    """An exponential squash that is linear near zero, so weak signals survive stacked layers.

    ``v = (1 - exp(-n)) s / n`` with ``n = |s|``. Mazzia, Salvetti and Chiaberge (2021),
    arXiv:2101.12491.
    """

    curve = Curve("exponential")


class TanhSquash(Squash):
    """A squash that is linear near zero and saturates sooner than the others.

    ``v = tanh(n) s / n`` with ``n = |s|``. It has not been checked against a published source.
    """

    curve = Curve("tanh")


class UnitSquash(Squash):
    """Keep only the direction: every capsule gets length 1, and a zero capsule stays zero.

    ``v = s / |s|``. Lengths cannot serve as scores, so it needs the ``cross-entropy`` loss.
    """

    bounded = False
    curve = Curve("constant")


class IdentitySquash(Squash):
    """Leave capsules as they are: the control for any squash.

    ``v = s``. Lengths are unbounded, so it needs the ``cross-entropy`` loss.
    """

    bounded = False
    curve = Curve("linear")


class LayerNormSquash(Squash):
    """Standardise each pose over its components, then scale and shift it by learned vectors.

    ``v = gamma (s - mean) / sqrt(var + 1e-5) + beta``. Lengths stay near ``sqrt(D)``, so it needs
    the ``cross-entropy`` loss. Tsai et al. (2020), arXiv:2002.04764.
    """

    bounded = False

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim))

    def forward(self, poses: Tensor) -> Tensor:
        standardised = F.layer_norm(widened(poses), (self.dim,))
        return (standardised * self.weight + self.bias).to(poses.dtype)
