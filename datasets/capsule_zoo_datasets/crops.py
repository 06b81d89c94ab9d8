"""Random placement of images, for the protocols that draw their own."""

import torch
from torch import Tensor
from torch.nn import functional as F


def crop_randomly(images: Tensor, side: int, generator: torch.Generator | None = None) -> Tensor:
    """Cut a square from each of ``(n, channels, height, width)`` square images."""
    windows = images.unfold(2, side, 1).unfold(3, side, 1)
    tops, lefts = torch.randint(
        windows.shape[2], (2, len(images)), generator=generator, device=images.device
    )
    return windows[torch.arange(len(images), device=images.device), :, tops, lefts]


def place_randomly(images: Tensor, side: int, generator: torch.Generator | None = None) -> Tensor:
    """Put each square image, whole, anywhere on a black square canvas."""
    return crop_randomly(F.pad(images, [side - images.shape[-1]] * 4), side, generator)
