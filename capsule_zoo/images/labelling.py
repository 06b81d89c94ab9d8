"""From a source's own labels to class indices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.images.sets import ImageData, ImageSet


@dataclass
class Part:
    """Images with the labels that their source gives them: all whole numbers, or all text."""

    images: NDArray[Any]
    labels: NDArray[Any]
    names: tuple[str, ...] | None = None


def labelled(parts: Mapping[str, Part], source: str) -> ImageData:
    """Number the classes of a "train" part and of any test parts together."""
    if len({part.labels.dtype.kind == "U" for part in parts.values()}) > 1:
        raise InputError(f"{source}: some labels are text and some are numbers. Use one kind.")
    if len({part.labels.shape[1:] for part in parts.values()}) > 1:
        raise InputError(f"{source}: its parts differ in the number of labels per image.")
    classes = np.unique(np.concatenate([part.labels.ravel() for part in parts.values()]))
    if unseen := [str(key) for key in np.setdiff1d(classes, parts["train"].labels)]:
        notice(f"{source}: there is no training image of the class(es) {', '.join(unseen)}.")
    named = classes.dtype.kind == "U"
    ids = tuple(range(len(classes)) if named else classes.tolist())
    sets = {
        key: ImageSet(part.images, np.searchsorted(classes, part.labels), names=part.names)
        for key, part in parts.items()
    }
    names = dict(zip(ids, map(str, classes), strict=True))
    return ImageData(sets.pop("train"), sets, ids, names, source, named)


def unlabelled(images: NDArray[Any], names: tuple[str, ...], source: str) -> ImageData:
    """Return images to predict, as ``train``."""
    labels = np.zeros((len(images), 0), dtype=np.int64)
    return ImageData(ImageSet(images, labels, names=names), {}, (), {}, source)


def numbers_if_possible(labels: NDArray[Any]) -> NDArray[Any]:
    """Return text labels as ids, if each is a whole number and no two mean the same one."""
    texts = np.unique(labels).tolist()
    numeric = all(text.isascii() and text.isdigit() and len(text) < 19 for text in texts)
    if numeric and len({int(text) for text in texts}) == len(texts):
        return labels.astype(np.int64)
    return labels
