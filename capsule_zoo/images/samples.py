"""Images as the training loop takes them, with random changes drawn per image on their device."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo.images.sets import ImageSet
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


class ImageSamples:
    """A set of images held on one device, and scaled and augmented there batch by batch."""

    def __init__(
        self, image_set: ImageSet, settings: ImageAugmentSettings, device: torch.device | str
    ) -> None:
        def place(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(device)

        side = min(image_set.images.shape[2:])
        for name in ("shift", "erase"):
            if getattr(settings, name) >= max(side, 1):
                raise InputError(
                    f"augment.{name} is {getattr(settings, name)}, which could blank an image "
                    f"whose side is {side}. Lower it: --set augment.{name}={side // 8}"
                )
        self._settings = settings
        self._images, self._labels = place(image_set.images), place(image_set.labels)
        self._targets = None if image_set.targets is None else place(image_set.targets)
        self._redrawn = None
        if image_set.redraw is not None:
            originals = self._images if image_set.originals is None else place(image_set.originals)
            self._redrawn = image_set.redraw(originals, self._labels)

    def __len__(self) -> int:
        return len(self._images)

    def order(self) -> Tensor:
        """Return every index once, shuffled."""
        return torch.randperm(len(self)).to(self._images.device)

    def batch(self, indices: Tensor, *, augment: bool) -> Batch:
        """Return those images in [0, 1]; without ``augment``, exactly as they are tested."""
        if augment and self._redrawn is not None:
            batch = self._redrawn(indices)
        else:
            targets = None if self._targets is None else unit_range(self._targets[indices])
            batch = Batch(unit_range(self._images[indices]), self._labels[indices], targets)
        return augment_batch(batch, self._settings) if augment else batch


def unit_range(images: Tensor) -> Tensor:
    """Return an ImageSet's images as a model takes them: float32 in [0, 1]."""
    return images.float() / 255 if images.dtype == torch.uint8 else images
