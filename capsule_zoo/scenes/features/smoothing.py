"""Edge-aware smoothing with a finite reach: a few dilated 3 x 3 bilateral passes."""

import torch
from torch import Tensor

NEIGHBOURS = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right)


def crop(image: Tensor, border: int, down: int = 0, right: int = 0) -> Tensor:
    """Drop ``border`` pixels from each side of (batch, height, width, channels), with a shift."""
    height, width = image.shape[1:3]
    return image[:, border + down : height - border + down, border + right : width - border + right]


def smooth(features: Tensor, present: Tensor, edge_gain: Tensor, step: int) -> Tensor:
    """Average each pixel with the eight pixels ``step`` away, as far as they resemble it.

    A neighbour weighs ``exp(-distance)`` against the pixel's own 1. Nothing is padded, so a
    pixel's result is the same in a patch as in a tile.

    Args:
        features: (batch, height, width, channels).
        present: (batch, height, width, 1): 1 for a pixel with data, 0 for one without.
        edge_gain: Factors for the leading channels, over which the Euclidean distance is taken.
        step: The dilation. The result is smaller by this much on every side.
    """
    guide = features[..., : edge_gain.shape[0]] * edge_gain
    own_guide = crop(guide, step)
    total = crop(features, step)
    weights = torch.ones_like(total[..., :1])
    for down, right in NEIGHBOURS:
        shift = (step, down * step, right * step)
        distance = torch.linalg.vector_norm(crop(guide, *shift) - own_guide, dim=-1, keepdim=True)
        weight = torch.exp(-distance) * crop(present, *shift)
        total = torch.addcmul(total, weight, crop(features, *shift))
        weights = weights + weight
    return total / weights


def blur(features: Tensor, present: Tensor, step: int) -> Tensor:
    """Like ``smooth``, but every pixel that has data weighs the same."""
    total = torch.cat([features * present, present], dim=-1)
    total = total[:, : -2 * step] + total[:, step:-step] + total[:, 2 * step :]
    total = total[:, :, : -2 * step] + total[:, :, step:-step] + total[:, :, 2 * step :]
    return total[..., :-1] / total[..., -1:].clamp(min=1)
