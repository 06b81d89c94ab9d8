"""The ways to turn a child's logits into its couplings, in plain torch."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError, choices

# The C and Triton kernels know a normaliser by its position here.
NORMALISERS = ("softmax", "leaky", "sigmoid", "max-min")


def check_normaliser(normaliser: str) -> None:
    """Refuse a name that is not one of ``NORMALISERS``."""
    if normaliser not in NORMALISERS:
        raise InputError(f"Unknown normaliser '{normaliser}'. {choices(normaliser, NORMALISERS)}")


def first_coupling(normaliser: str, parents: int) -> float:
    """Return the coupling that logits of zero give."""
    return 1 / {"softmax": parents, "leaky": parents + 1, "sigmoid": 2, "max-min": 1}[normaliser]


def normalise(logits: Tensor, normaliser: str = "softmax", dim: int = -1) -> Tensor:
    """Return couplings, of the logits' shape and type, for parents that lie along ``dim``.

    ``leaky`` is a softmax with one more logit, fixed at 0, whose share is dropped. ``max-min`` is
    ``(b - min) / (max - min)``, and 1 with no gradient where all of a child's logits are equal.
    """
    check_normaliser(normaliser)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if normaliser == "softmax":
        couplings = wide.softmax(dim)
    elif normaliser == "leaky":
        with_orphan = torch.cat([wide, torch.zeros_like(wide.narrow(dim, 0, 1))], dim)
        couplings = with_orphan.softmax(dim).narrow(dim, 0, wide.shape[dim])
    elif normaliser == "sigmoid":
        couplings = wide.sigmoid()
    else:
        low = wide.amin(dim, keepdim=True)
        spread = wide.amax(dim, keepdim=True) - low
        tied = spread == 0
        couplings = torch.where(tied, 1.0, (wide - low) / torch.where(tied, 1.0, spread))
    return couplings.to(logits.dtype)
