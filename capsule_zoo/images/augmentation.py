"""Random changes to a batch of images, each drawn per image, on the images' device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo.training.batches import Batch


@dataclass(frozen=True, kw_only=True)
class ImageAugmentSettings:
    """The ``augment`` section of a config for images. A model's recipe changes these defaults.

    Args:
        shift: The largest move along each axis, in whole pixels. Black fills the gap.
        rotation: The largest turn either way, in degrees.
        scale: The largest change in size along each axis, as a share.
        flip: Whether to mirror half of the images left to right.
        erase: The side of one square that is blacked out, in pixels.
        brightness: The largest amount added to or taken from all values.
        contrast: The largest change in contrast, as a share.
    """

    shift: int = 0
    rotation: float = 0.0
    scale: float = 0.0
    flip: bool = False
    erase: int = 0
    brightness: float = 0.0
    contrast: float = 0.0

    def __post_init__(self) -> None:
        limits = {"rotation": 180, "scale": 0.9, "brightness": 1, "contrast": 1}
        for name in ("shift", "erase", *limits):
            value = getattr(self, name)
            if not 0 <= value <= limits.get(name, math.inf):
                allowed = f"between 0 and {limits[name]}" if name in limits else "at least 0"
                raise InputError(f"augment.{name} must be {allowed}, but got {value}.")


def augment_batch(batch: Batch, settings: ImageAugmentSettings) -> Batch:
    """Return a changed batch. Its targets move with its inputs, and keep their own values."""
    inputs, targets = batch.inputs, batch.targets
    if settings.shift or settings.rotation or settings.scale or settings.flip:
        if targets is None:
            inputs = _move(inputs, settings)
        else:
            layers = torch.cat([inputs[:, None], targets], dim=1)
            layers = _move(layers.flatten(1, 2), settings).unflatten(1, layers.shape[1:3])
            inputs, targets = layers[:, 0], layers[:, 1:]
    if settings.brightness or settings.contrast:
        inputs = _relight(inputs, settings.brightness, settings.contrast)
    if settings.erase:
        inputs = _erase(inputs, settings.erase)
    return Batch(inputs, batch.labels, targets)


def warp(images: Tensor, matrices: Tensor, offsets: Tensor, *, smooth: bool = True) -> Tensor:
    """Move the point ``p`` of each image to ``matrix @ p + offset``, and fill with black.

    Points are (x, y) in pixels from the image's centre, with y downwards. ``matrices`` is
    ``(batch, 2, 2)`` and ``offsets`` ``(batch, 2)``. ``smooth`` interpolates between pixels.
    """
    _, _, height, width = images.shape
    a, b, c, d = (matrices.flatten(1).T)[..., None, None]
    x = _centre_pixels(width, images) - offsets[:, 0, None, None]
    y = _centre_pixels(height, images)[:, None] - offsets[:, 1, None, None]
    half = (a * d - b * c) / 2
    grid = torch.stack([(d * x - b * y) / (half * width), (a * y - c * x) / (half * height)], -1)
    mode = "bilinear" if smooth else "nearest"
    return F.grid_sample(images, grid, mode=mode, align_corners=False).clamp(0, 1)


def _centre_pixels(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device, dtype=like.dtype) - (size - 1) / 2


def _draw_within(limit: float, like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((len(like), *shape)).uniform_(-limit, limit)


def _move(images: Tensor, settings: ImageAugmentSettings) -> Tensor:
    angle = _draw_within(math.radians(settings.rotation), images)
    turns = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1)
    sizes = 1 + _draw_within(settings.scale, images, 1, 2)
    if settings.flip:
        sizes[..., 0] *= torch.where(_draw_within(1, images, 1) < 0, -1, 1)
    shift = settings.shift
    offsets = torch.randint(-shift, shift + 1, (len(images), 2), device=images.device)
    smooth = bool(settings.rotation or settings.scale)
    return warp(images, turns.unflatten(1, (2, 2)) * sizes, offsets, smooth=smooth)


def _relight(images: Tensor, brightness: float, contrast: float) -> Tensor:
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    gain = 1 + _draw_within(contrast, images, 1, 1, 1)
    return ((images - mean) * gain + mean + _draw_within(brightness, images, 1, 1, 1)).clamp(0, 1)


def _erase(images: Tensor, side: int) -> Tensor:
    def cover(size: int) -> Tensor:
        start = torch.randint(size - side + 1, (len(images), 1, 1), device=images.device)
        steps = torch.arange(size, device=images.device)
        return (steps >= start) & (steps < start + side)

    rows, cols = cover(images.shape[2]), cover(images.shape[3])
    return images.masked_fill(rows[..., None] & cols[..., None, :], 0)
