"""Telling an array's layout and scale, and turning it into images."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.errors import InputError, notice

_MOST_CHANNELS = 4
# Arithmetic such as resizing leaves values this far outside [0, 1].
_ROUNDING = 1e-4


def as_images(values: ArrayLike, origin: str, *, channels: int | None = None) -> NDArray[Any]:
    """Return ``(n, channels, height, width)`` images, in uint8 or in float32 within [0, 1].

    Args:
        values: ``(n, height, width)``, or with a channel axis second or last.
        origin: What to call them in a message.
        channels: How many channels they should have, if that is known. It settles the layout.
    """
    array = np.asarray(values)
    if array.ndim not in (3, 4) or array.size == 0:
        raise InputError(
            f"{origin}: images are shaped (n, height, width), (n, channels, height, width) or "
            f"(n, height, width, channels), but these are {array.shape}. Reshape them."
        )
    array = array[:, None] if array.ndim == 3 else _channels_first(array, origin, channels)
    return np.ascontiguousarray(_scale_values(array, origin))


def _channels_first(array: NDArray[Any], origin: str, channels: int | None) -> NDArray[Any]:
    _, second, middle, last = array.shape
    evidence = (
        (second == channels, last == channels),
        (second <= _MOST_CHANNELS, last <= _MOST_CHANNELS),
        (middle == last, middle == second),  # Images with many channels are usually square.
    )
    for first_fits, last_fits in evidence:
        if first_fits != last_fits:
            return array if first_fits else np.moveaxis(array, -1, 1)
    raise InputError(
        f"{origin}: in the shape {array.shape}, the channels could be the second axis or the "
        "last. Crop or pad the images to a square whose side is not the number of channels."
    )


def _scale_values(array: NDArray[Any], origin: str) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin}: images hold real numbers, but these are {array.dtype}.")
    if array.dtype == bool:
        return array.astype(np.uint8) * np.uint8(255)
    low, high = float(array.min()), float(array.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        raise InputError(f"{origin}: some values are NaN or infinite. Replace them with numbers.")
    if array.dtype.kind == "u" and array.itemsize <= 2:
        white = 256**array.itemsize - 1
        return array if array.itemsize == 1 else array.astype(np.float32) / np.float32(white)
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return array.astype(np.float32).clip(0, 1)
    if low >= 0 and high <= 255 and np.array_equal(array, whole := array.astype(np.uint8)):
        notice(f"{origin}: the values are whole numbers up to {high:g}; taking 255 as white.")
        return whole
    raise InputError(
        f"{origin}: the values run from {low:g} to {high:g}, so their scale is unknown. Give "
        "floats in [0, 1], uint8 or uint16."
    )


def match_types(stacks: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Return the images all in uint8, or else all in float32."""
    if all(stack.dtype == np.uint8 for stack in stacks):
        return stacks
    return [stack / np.float32(255) if stack.dtype == np.uint8 else stack for stack in stacks]


def match_channels(images: NDArray[Any], channels: int | None, origin: object) -> NDArray[Any]:
    """Convert between grey and colour where nothing is lost, and refuse any other mismatch."""
    held = images.shape[1]
    if channels in (None, held):
        return images
    if (held, channels) == (1, 3):
        return images.repeat(3, axis=1)
    if channels == 1 and (images == images[:, :1]).all():
        return np.ascontiguousarray(images[:, :1])
    raise InputError(
        f"{origin}: the images have {held} channel(s), but {channels} are needed. Convert them "
        "to the form of the training images."
    )
