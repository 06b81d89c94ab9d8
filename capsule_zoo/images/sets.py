"""Images with their labels, in memory, and the numbering of their classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.contracts import InputShape
from capsule_zoo.training.batches import Batch

Redraw = Callable[[Tensor, Tensor], Callable[[Tensor], Batch]]
# What a source may call each of its parts.
ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
ROLES |= dict.fromkeys(("val", "valid", "validation"), "validation")


@dataclass
class ImageSet:
    """Images as a model sees them in testing.

    Attributes:
        images: ``(n, channels, height, width)``: uint8, or float32 in [0, 1].
        labels: Indices into the class ids, ``(n,)`` or ``(n, objects)``; ``(n, 0)`` if unlabelled.
        targets: ``(n, objects, channels, height, width)``: each object alone, for the decoder.
        names: Where each image came from.
        originals: What ``redraw`` works from, one entry per image.
        redraw: For a protocol that makes its training images afresh. It is called once with
            ``originals`` and ``labels`` on the device, and returns a function from indices to a
            batch. It takes the place of the augmentation in a model's recipe.
    """

    images: NDArray[Any]
    labels: NDArray[np.int64]
    targets: NDArray[Any] | None = None
    names: tuple[str, ...] | None = None
    originals: NDArray[Any] | None = None
    redraw: Redraw | None = None

    def __post_init__(self) -> None:
        self.images, self.labels = np.asarray(self.images), np.asarray(self.labels, dtype=np.int64)
        if self.images.ndim != 4 or self.images.dtype not in (np.uint8, np.float32):
            raise InputError(
                "An ImageSet holds (n, channels, height, width) images in uint8 or float32, but "
                f"got {self.images.shape} in {self.images.dtype}. Convert them with as_images()."
            )
        for name in ("labels", "targets", "names", "originals"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self):
                raise InputError(
                    f"There are {len(self)} images but {len(values)} {name}. Give one per image."
                )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def is_bounded(self) -> bool:
        """Whether its values lie from black to white. Those that a program passes need not."""
        return self.images.dtype == np.uint8 or bool(
            0 <= self.images.min() <= self.images.max() <= 1
        )

    @property
    def is_standardised(self) -> bool:
        """Whether so many values lie well outside [0, 1] that they have another scale."""
        some = self.images[:: max(1, len(self) // 256)]
        return not self.is_bounded and bool((np.abs(some - 0.5) > 0.6).mean() > 0.2)

    def subset(self, indices: ArrayLike | slice) -> "ImageSet":
        """Return the images at these indices, in this slice, or where this mask is true."""
        rows = np.arange(len(self))[indices if isinstance(indices, slice) else np.asarray(indices)]
        return replace(
            self,
            images=self.images[rows],
            labels=self.labels[rows],
            targets=None if self.targets is None else self.targets[rows],
            names=None if self.names is None else tuple(self.names[row] for row in rows),
            originals=None if self.originals is None else self.originals[rows],
        )


@dataclass
class ImageData:
    """A training set and its test sets.

    Attributes:
        train: The images to train on, or all of them if the source has no test set.
        tests: "test" is the headline one, and a protocol may add others, such as "novel".
        class_ids: The source's own ids, ascending. 0 is a class like any other.
        class_names: By id.
        source: The file, folder or data set's name.
        named: Whether the source knows its classes by name only, so that the ids are made up.
    """

    train: ImageSet
    tests: dict[str, ImageSet]
    class_ids: tuple[int, ...]
    class_names: dict[int, str] = field(default_factory=dict)
    source: str = "images"
    named: bool = False

    @property
    def input_shape(self) -> InputShape:
        """Channels, height and width."""
        _, channels, height, width = self.train.images.shape
        return channels, height, width

    def for_classes(self, class_ids: Sequence[int], class_names: Mapping[int, str]) -> "ImageData":
        """Return the same images labelled by a trained model's classes, which may be more."""
        names = {key: class_names.get(key, str(key)) for key in class_ids}
        known: list[Any] = list(names.values() if self.named else names)
        own = [self.class_names[key] if self.named else key for key in self.class_ids]
        if unknown := [str(key) for key in own if key not in known]:
            raise InputError(
                f"{self.source}: the model was not trained on the class(es) {', '.join(unknown)}. "
                f"It knows {', '.join(map(str, known))}. Rename or remove the others."
            )
        index = np.array([known.index(key) for key in own], dtype=np.int64)
        return replace(
            self,
            train=replace(self.train, labels=index[self.train.labels]),
            tests={key: replace(s, labels=index[s.labels]) for key, s in self.tests.items()},
            class_ids=tuple(class_ids),
            class_names=names,
        )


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
