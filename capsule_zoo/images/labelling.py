"""From a source's own labels to class indices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.images.sets import ImageData, ImageSet

# What a source may call each of its parts.
ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
ROLES |= dict.fromkeys(("val", "valid", "validation"), "validation")


class Part(NamedTuple):
    """Images with the labels that their source gives them: all whole numbers, or all text."""

    images: NDArray[Any]
    labels: NDArray[Any]
    names: tuple[str, ...] | None = None


def number_classes(parts: Mapping[str, Part], path: Path) -> ImageData:
    """Number the classes of all parts together. A lone part is the training set."""
    if len(parts) == 1:
        parts = {"train": next(iter(parts.values()))}
    elif "train" not in parts:
        raise InputError(f"{path}: has a validation and a test part, but no training part. Add it.")
    elif "test" not in parts:
        notice(f"{path}: there is no test part, so the validation part is the test set.")
        parts = {"train": parts["train"], "test": parts["validation"]}
    elif "validation" in parts:
        notice(f"{path}: its validation part is scored as a second test set, and chooses nothing.")
    if len({(part.labels.dtype.kind, part.labels.shape[1:]) for part in parts.values()}) > 1:
        raise InputError(f"{path}: its parts differ in the kind or number of labels. Use one form.")
    classes = np.unique(np.concatenate([part.labels.ravel() for part in parts.values()]))
    if unseen := [str(key) for key in np.setdiff1d(classes, parts["train"].labels)]:
        notice(f"{path}: there is no training image of the class(es) {', '.join(unseen)}.")
    named = classes.dtype.kind == "U"
    ids = tuple(range(len(classes)) if named else classes.tolist())
    sets = {
        key: ImageSet(part.images, np.searchsorted(classes, part.labels), names=part.names)
        for key, part in parts.items()
    }
    names = dict(zip(ids, map(str, classes), strict=True))
    return ImageData(sets.pop("train"), sets, ids, names, str(path), named)


def without_labels(images: NDArray[Any], names: list[str], path: Path) -> ImageData:
    """Return images to predict, as ``train``."""
    labels = np.zeros((len(images), 0), dtype=np.int64)
    return ImageData(ImageSet(images, labels, names=tuple(names)), {}, (), {}, str(path))


def numbers_if_possible(labels: NDArray[Any]) -> NDArray[Any]:
    """Return text labels as ids, if each is a whole number and no two mean the same one."""
    texts = np.unique(labels).tolist()
    numeric = all(text.isascii() and text.isdigit() and len(text) < 19 for text in texts)
    if numeric and len({int(text) for text in texts}) == len(texts):
        return labels.astype(np.int64)
    return labels
