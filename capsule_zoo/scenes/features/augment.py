"""Augmentation of patches. All of it runs on the device, and most of it on indices alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """How training patches of a scene are drawn and varied.

    Args:
        flips: Give each patch one of its eight flips and quarter turns.
        paste: The share of patches in which a half-plane that misses the centre comes from
            another patch, so that the network cannot lean on a pixel's surroundings.
        noise: The standard deviation of a random spectrum added to a whole patch. Before
            smoothing, each feature has a standard deviation of 1.
        balance: A pixel is drawn in proportion to its class's size to the power ``-balance``:
            0 treats all pixels alike, and 1 all classes.
        unlabelled: The share of an epoch that is drawn from the scene's other pixels, with the
            classes that the teacher gives them. 0 for no teacher.
        min_epoch: An epoch has at least this many patches, repeating pixels if need be.
        max_epoch: An epoch has at most this many patches; 0 for no limit.
    """

    flips: bool = False
    paste: float = 0.0
    noise: float = 0.0
    balance: float = 0.0
    unlabelled: float = 0.0
    min_epoch: int = 0
    max_epoch: int = 0

    def __post_init__(self) -> None:
        for name in ("paste", "balance", "unlabelled"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"augment.{name} must lie in [0, 1], got {getattr(self, name)}.")
        for name in ("noise", "min_epoch", "max_epoch"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"augment.{name} must be at least 0, got {getattr(self, name)}.")

    def epoch_length(self, samples: int) -> int:
        """Return the patches in an epoch over that many pixels. The cap outranks the floor."""
        length = max(samples, self.min_epoch)
        return min(length, self.max_epoch or length)


def orientations(window: int) -> Tensor:
    """Return (8, 2, window, window) row and column offsets from the centre, the identity first."""
    steps = torch.arange(window) - window // 2
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"))
    return torch.stack(
        [side.rot90(turns, (1, 2)) for side in (offsets, offsets.mT) for turns in range(4)]
    )


def paste_context(places: Tensor, offsets: Tensor, share: float) -> Tensor:
    """In a ``share`` of the patches, take a random half-plane from the batch's previous patch.

    Args:
        places: (batch, window, window): where each pixel of each patch is stored.
        offsets: (2, window, window): each pixel's row and column from the centre.
        share: The probability for each patch.
    """
    turn, depth, lot = torch.rand(3, places.shape[0], 1, 1, device=places.device)
    angle = 2 * math.pi * turn
    along = offsets[0] * angle.sin() + offsets[1] * angle.cos()
    replaced = (along > 0.5 + depth * (places.shape[1] // 2)) & (lot < share)
    return torch.where(replaced, places.roll(1, dims=0), places)
