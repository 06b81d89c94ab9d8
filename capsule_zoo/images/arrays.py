"""Images in arrays and ``.npz`` archives: telling their layout, their scale and their labels."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.images import sets
from capsule_zoo.images.sets import ImageData
from capsule_zoo.scenes.io.limits import reading

_MOST_CHANNELS = 4
# Arithmetic such as resizing leaves values this far outside [0, 1].
_ROUNDING = 1e-4
_PATTERNS = {"x_{}": "y_{}", "{}_x": "{}_y", "{}_images": "{}_labels", "images_{}": "labels_{}"}
# A scene may be stored under these names too, so they alone prove nothing.
_VAGUE_IMAGES = ("x", "data", "arr_0")
_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")


def as_images(
    values: ArrayLike, origin: str, *, channels: int | None = None, any_scale: bool = False
) -> NDArray[Any]:
    """Return ``(n, channels, height, width)`` images, in uint8 or in float32 within [0, 1].

    Args:
        values: ``(n, height, width)``, or with a channel axis second or last.
        origin: What to call them in a message.
        channels: How many channels they should have, if that is known. It settles the layout.
        any_scale: Keep floats of an unknown scale as they are, and do not refuse them.
    """
    array = np.asarray(values)
    if array.ndim not in (3, 4) or array.size == 0:
        raise InputError(
            f"{origin}: images are shaped (n, height, width), (n, channels, height, width) or "
            f"(n, height, width, channels), but these are {array.shape}. Reshape them."
        )
    array = put_channels_first(array, origin, channels)
    return np.ascontiguousarray(_scale_values(array, origin, any_scale))


def put_channels_first(array: NDArray[Any], origin: str, channels: int | None) -> NDArray[Any]:
    """Return a view of the images as ``(n, channels, height, width)``."""
    if array.ndim == 3:
        return array[:, None]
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


def _scale_values(array: NDArray[Any], origin: str, any_scale: bool) -> NDArray[Any]:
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
    if any_scale and array.dtype.kind == "f":
        return array.astype(np.float32)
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


def holds_images(path: Path) -> bool:
    """Whether an archive holds images and not a cube. A damaged one is left to the scene reader."""
    with suppress(InputError), reading(path), path.open("rb") as file, np.load(file) as archive:
        for key, labels_key in _pair_names(archive.files).values():
            if key.lower() not in _VAGUE_IMAGES:
                return True
            shape = archive[key].shape
            if len(shape) != 3 or labels_key is None:
                return len(shape) == 4 and shape[0] > 1
            labels = archive[labels_key]
            if labels.shape in (shape[:1], (shape[0], 1)):
                # Beside a cube with its bands first, an unnamed vector is its wavelengths.
                return labels_key != "arr_1" or len(np.unique(labels)) < shape[0]
            # A table could be a label map, but no map has one pixel, of class 1, in each row.
            is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=-1) == 1).all()
            is_map = labels.shape in (shape[:2], shape[1:], shape[::2]) and not is_one_hot
            return labels.shape[:-1] == shape[:1] and not is_map
    return False


def read_arrays(
    arrays: Mapping[str, NDArray[Any]],
    path: Path,
    *,
    need_labels: bool,
    channels: int | None,
    any_scale: bool = False,
) -> ImageData:
    """Read every part of an archive."""
    pairs = _pair_names(arrays)
    if not pairs:
        raise InputError(
            f"{path}: no images among its arrays ({', '.join(arrays) or 'none'}). Name them "
            "'images' and 'labels', or 'x_train', 'y_train', 'x_test' and 'y_test'."
        )
    keys = [key for key, _ in pairs.values()]
    stacks = [
        as_images(arrays[key], f"{path}, '{key}'", channels=channels, any_scale=any_scale)
        for key in keys
    ]
    stacks = match_types([match_channels(stack, channels, path) for stack in stacks])
    if len({stack.shape[1:] for stack in stacks}) > 1:
        sizes = ", ".join(f"'{key}' is {arrays[key].shape}" for key in keys)
        raise InputError(f"{path}: {sizes}. Give all the images one size.")
    # A trained model's own images are read as they were when it learned them.
    brightest = max(stack.max() * (1 if stack.dtype == np.uint8 else 255) for stack in stacks)
    if 0 < brightest <= 1 and (channels is None or not need_labels):
        raise InputError(
            f"{path}: its images are almost black, as white is 255 in uint8 and 65535 in uint16. "
            "Scale them so that white is 1, and save them as floats."
        )
    if not need_labels:
        names = [f"{key}[{row}]" for key in keys for row in range(len(arrays[key]))]
        return sets.without_labels(np.concatenate(stacks), names, path)
    parts = {}
    for (role, (key, labels_key)), stack in zip(pairs.items(), stacks, strict=True):
        if labels_key is None:
            raise InputError(
                f"{path}: there are no labels for '{key}'. Store numbers or text as 'labels' "
                "beside 'images', or as 'y_train' beside 'x_train'."
            )
        labels = _check_labels(arrays[labels_key], len(stack), f"{path}, '{labels_key}'")
        parts[role] = sets.Part(stack, labels[:, 0] if labels.shape[1] == 1 else labels)
    data = sets.number_classes(parts, path)
    if channels is None and data.class_ids[0] < 0 and data.class_ids != (-1, 1):
        raise InputError(
            f"{path}: the label {data.class_ids[0]} could be a class, or mark images without one. "
            "Remove those images, or number the classes from 0."
        )
    return data


def _pair_names(names: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """Return the names of each part's images, and of its labels if it has any."""
    keys = {key.lower(): key for key in names}
    pairs = {
        role: (keys[images.format(word)], keys.get(labels.format(word)))
        for word, role in sets.ROLES.items()
        for images, labels in _PATTERNS.items()
        if images.format(word) in keys
    }
    whole = next((keys[key] for key in ("images", *_VAGUE_IMAGES) if key in keys), None)
    if whole is not None and "train" not in pairs:
        pairs = {"train": (whole, next((keys[k] for k in _LABELS if k in keys), None))} | pairs
    order = [role for role in ("train", "validation", "test") if role in pairs]
    return {} if "cube" in keys else {role: pairs[role] for role in order}


def _check_labels(labels: NDArray[Any], count: int, origin: str) -> NDArray[Any]:
    """Return a column of labels for each object in an image. One-hot rows become such."""
    if labels.ndim not in (1, 2) or len(labels) != count or labels.size == 0:
        raise InputError(f"{origin}: is {labels.shape}. Give one label per image, {count} in all.")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "U":
        labels = sets.numbers_if_possible(labels).reshape(count, -1)
    elif labels.dtype.kind in "biuf" and (np.isfinite(labels) & (labels % 1 == 0)).all():
        labels = labels.astype(np.int64).reshape(count, -1)
    else:
        raise InputError(f"{origin}: labels must be whole numbers or text, with none missing.")
    if labels.shape[1] > 1 and labels.dtype.kind == "i" and np.isin(labels, (0, 1)).all():
        if np.ptp(labels.sum(axis=1)) or not labels.any():
            raise InputError(f"{origin}: each row must mark the same number of classes, 1 or more.")
        return np.nonzero(labels)[1].reshape(count, -1)
    ordered = np.sort(labels, axis=1)
    if (repeats := (ordered[:, 1:] == ordered[:, :-1]).any(axis=1)).any():
        raise InputError(f"{origin}: row {repeats.argmax()} names a class twice. Give each once.")
    return labels
