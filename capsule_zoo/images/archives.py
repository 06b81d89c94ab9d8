"""Images in a NumPy ``.npz`` archive."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.images.arrays import as_images, with_channels
from capsule_zoo.images.labelling import Part, labelled, numbers_if_possible, unlabelled
from capsule_zoo.images.sets import ImageData

_PARTS = {"train": "train", "val": "validation", "valid": "validation", "test": "test"}
_PATTERNS = (
    ("x_{}", "y_{}"),
    ("{}_x", "{}_y"),
    ("{}_images", "{}_labels"),
    ("images_{}", "labels_{}"),
)
# A scene may be stored under these names too, so they alone prove nothing.
_VAGUE_IMAGES = ("x", "data", "arr_0")
_LABELS = ("labels", "y", "label", "targets", "target", "arr_1")


def holds_images(path: Path) -> bool:
    """Whether an archive holds images and not a cube. A damaged one is left to the scene reader."""
    try:
        pairs = _pairs(_list_arrays(path))
        if not pairs:
            return False
        images_key, labels_key = next(iter(pairs.values()))
        if images_key.lower() not in _VAGUE_IMAGES:
            return True
        shape = _read(path, images_key).shape
        if len(shape) == 4 and shape[0] > 1:
            return True
        if len(shape) != 3 or labels_key is None:
            return False
        labels = _read(path, labels_key)
    except InputError:
        return False
    if labels.shape in (shape[:1], (shape[0], 1)):
        # Beside a cube with its bands first, an unnamed vector is its wavelengths: no repeats.
        return labels_key != "arr_1" or len(np.unique(labels)) < shape[0]
    if labels.ndim != 2 or len(labels) != shape[0]:
        return False
    if labels.shape not in (shape[:2], shape[1:], shape[::2]):
        return True
    # The table could be a label map, but no map has exactly one pixel, of class 1, in each row.
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def read_archive(path: Path, *, need_labels: bool, channels: int | None) -> ImageData:
    """Read every part of an archive."""
    keys = _list_arrays(path)
    pairs = _pairs(keys)
    if not pairs:
        raise InputError(
            f"{path}: no images among its arrays ({', '.join(keys) or 'none'}). Name them "
            "'images' and 'labels', or 'x_train', 'y_train', 'x_test' and 'y_test'."
        )
    images = {}
    for part, (key, _) in pairs.items():
        origin = f"{path}, '{key}'"
        array = as_images(_read(path, key), origin, channels=channels)
        images[part] = with_channels(array, channels, origin)
    if len({array.shape[1:] for array in images.values()}) > 1:
        sizes = ", ".join(f"'{key}' is {images[part].shape}" for part, (key, _) in pairs.items())
        raise InputError(f"{path}: {sizes}. Give all the images one size.")
    if len({array.dtype for array in images.values()}) > 1:
        images = {
            part: array / np.float32(255) if array.dtype == np.uint8 else array
            for part, array in images.items()
        }
    # A trained model's own images are read as they were when it learned them.
    if channels is None or not need_labels:
        _require_visible(images.values(), path)
    if not need_labels:
        counts = {key: len(images[part]) for part, (key, _) in pairs.items()}
        names = tuple(f"{key}[{row}]" for key, count in counts.items() for row in range(count))
        return unlabelled(np.concatenate(list(images.values())), names, str(path))
    parts = {
        part: Part(images[part], _labels(path, key, labels, len(images[part])))
        for part, (key, labels) in pairs.items()
    }
    data = labelled(arranged(parts, path), str(path))
    if channels is None and data.class_ids[0] < 0 and data.class_ids != (-1, 1):
        raise InputError(
            f"{path}: the label {data.class_ids[0]} could be a class, or mark images without one. "
            "Remove those images, or number the classes from 0."
        )
    return data


def _require_visible(parts: Iterable[NDArray[Any]], path: Path) -> None:
    """Refuse 0 and 1 stored as uint8, or 0 to 255 as uint16, which read as almost black."""
    brightest = max(part.max() * (1 if part.dtype == np.uint8 else 255) for part in parts)
    if 0 < brightest <= 1:
        raise InputError(
            f"{path}: its images are almost black, as white is 255 in uint8 and 65535 in uint16. "
            "Scale them so that white is 1, and save them as floats."
        )


def arranged(parts: dict[str, Part], path: Path) -> dict[str, Part]:
    """Give a source's parts their roles: a lone part is "train", and a test set is "test"."""
    if len(parts) == 1:
        return {"train": next(iter(parts.values()))}
    if "train" not in parts:
        raise InputError(f"{path}: has a validation and a test part, but no training part. Add it.")
    if "test" not in parts:
        notice(f"{path}: there is no test part, so the validation part is the test set.")
        return {"train": parts["train"], "test": parts["validation"]}
    if "validation" in parts:
        notice(f"{path}: its validation part is scored as a second test set, and chooses nothing.")
    return parts


def _list_arrays(path: Path) -> list[str]:
    try:
        with np.load(path, mmap_mode="r", allow_pickle=False) as archive:
            return archive.files
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        raise InputError(f"{path}: is not a whole .npz file ({error}). Save it again.") from error


def _pairs(names: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """Return the names of each part's images, and of its labels if it has any."""
    keys = {key.lower(): key for key in names}
    if "cube" in keys:
        return {}
    pairs = {
        part: (keys[images.format(word)], keys.get(labels.format(word)))
        for word, part in _PARTS.items()
        for images, labels in _PATTERNS
        if images.format(word) in keys
    }
    whole = next((keys[key] for key in ("images", *_VAGUE_IMAGES) if key in keys), None)
    if whole is not None and "train" not in pairs:
        labels = next((keys[key] for key in _LABELS if key in keys), None)
        return {"train": (whole, labels)} | pairs
    return pairs


def _read(path: Path, key: str) -> NDArray[Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return np.asarray(archive[key])
    except MemoryError as error:
        raise InputError(
            f"{path}: '{key}' is too large for memory. Save fewer or smaller images."
        ) from error
    except Exception as error:
        raise InputError(
            f"{path}: '{key}' cannot be read ({error}). Save it again as an array of numbers or "
            "text, with all images of one size."
        ) from error


def _labels(path: Path, images: str, key: str | None, count: int) -> NDArray[Any]:
    if key is None:
        raise InputError(
            f"{path}: there are no labels for '{images}'. Store them as 'labels' beside 'images', "
            "or as 'y_train' beside 'x_train' and 'y_test' beside 'x_test'."
        )
    labels, origin = _read(path, key), f"{path}, '{key}'"
    if labels.ndim not in (1, 2) or len(labels) != count or labels.size == 0:
        raise InputError(
            f"{origin}: is shaped {labels.shape}, but there are {count} images. Give one label "
            "per image."
        )
    if labels.dtype.kind in "SU":
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "backslashreplace")
        labels = numbers_if_possible(labels)
    elif labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise InputError(f"{origin}: labels must be whole numbers or text, with none missing.")
    else:
        labels = labels.astype(np.int64)
    return labels if labels.ndim == 1 else _per_object(labels, origin)


def _per_object(labels: NDArray[Any], origin: str) -> NDArray[Any]:
    """Read a table of labels: one column, one-hot rows, or a column per object."""
    if labels.shape[1] == 1:
        return labels[:, 0]
    if labels.dtype.kind == "i" and np.isin(labels, (0, 1)).all():
        counts = labels.sum(axis=1)
        if counts.min() == 0 or counts.min() != counts.max():
            raise InputError(
                f"{origin}: its rows mark between {counts.min()} and {counts.max()} classes. "
                "Every image must have the same number of labels, at least one."
            )
        return _column_or_table(np.nonzero(labels)[1].reshape(len(labels), -1))
    ordered = np.sort(labels, axis=1)
    if (repeats := (ordered[:, 1:] == ordered[:, :-1]).any(axis=1)).any():
        raise InputError(
            f"{origin}: row {repeats.argmax()} names a class twice. With a column per object, an "
            "image's objects must be of different classes."
        )
    return labels


def _column_or_table(labels: NDArray[Any]) -> NDArray[Any]:
    return labels[:, 0] if labels.shape[1] == 1 else labels
