"""The checks of a data set."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo.images import ImageData
from capsule_zoo.registry.components import Component
from capsule_zoo.scenes import Scene
from capsule_zoo.testing.results import Checks, Limitation, NotApplicable, require


def checks(dataset: Component, data_dir: Path | None = None) -> Checks:
    subject = _Dataset(dataset, data_dir)
    return {
        "loads": subject.loads,
        "values": subject.values,
        "labels": subject.labels,
        "separate-test-set": subject.separate_test_set,
        "repeatable": subject.repeatable,
        "fetch": subject.fetch,
    }


class _Dataset:
    def __init__(self, dataset: Component, data_dir: Path | None) -> None:
        self.dataset, self.data_dir = dataset, data_dir

    @cached_property
    def data(self) -> Scene | ImageData:
        return self.dataset.build(self.data_dir).load()

    def loads(self) -> None:
        require(
            isinstance(self.data, Scene | ImageData),
            "load must return capsule_zoo.scenes.Scene or capsule_zoo.images.ImageData, but gave "
            f"{type(self.data).__name__}.",
        )

    def values(self) -> None:
        data = self.data
        if isinstance(data, Scene):
            require(len(data.cube.shape) == 3, "Its cube must be (rows, cols, bands).")
            for name in ("wavelengths", "good_bands"):
                values = getattr(data, name)
                require(
                    values is None or len(values) == data.shape[2],
                    f"Its {name} must have one entry for each of its {data.shape[2]} bands.",
                )
            has_data = any(data.valid(data.read(rows)).any() for rows in data.strips())
            require(has_data, "No pixel of its cube has data in all its good bands.")
            return
        for name, part in {"train": data.train, **data.tests}.items():
            require(len(part), f"Its set '{name}' is empty.")
            require(
                part.images.shape[1:] == data.input_shape,
                f"The images of '{name}' are {part.images.shape[1:]}, not {data.input_shape}.",
            )
            low, high = part.images.min(), part.images.max()
            require(
                part.images.dtype == np.uint8 or (low >= 0 and high <= 1),
                f"Float images must lie in [0, 1], but those of '{name}' span {low:g} to {high:g}.",
            )

    def labels(self) -> None:
        data = self.data
        if isinstance(data, Scene):
            if data.labels is None:
                raise Limitation("It has no labels, so training on it needs --labels.")
            require(
                data.labels.shape == data.shape[:2],
                f"Its labels are {data.labels.shape}, but its cube has {data.shape[:2]} pixels. "
                "The cube must be (rows, cols, bands).",
            )
            require(
                data.labels.dtype.kind in "iu" and data.labels.min() >= 0 and data.labels.any(),
                "Its labels must be positive integers, with 0 for an unlabelled pixel.",
            )
            return
        ids = list(data.class_ids)
        require(ids == sorted(set(ids)), f"Its class_ids must ascend, but are {ids}.")
        for name, part in {"train": data.train, **data.tests}.items():
            require(
                part.labels.size and part.labels.min() >= 0 and part.labels.max() < len(ids),
                f"The labels of '{name}' must be indices into class_ids, from 0 to {len(ids) - 1}.",
            )

    def separate_test_set(self) -> None:
        data = self.data
        if isinstance(data, Scene) or not data.tests:
            raise NotApplicable("It has no test set of its own, so training splits it.")
        seen = {hash(image.tobytes()) for image in data.train.images}
        for name, part in data.tests.items():
            shared = sum(hash(image.tobytes()) in seen for image in part.images)
            # Collected data sets often hold a few duplicates by accident.
            require(
                shared <= 0.01 * len(part),
                f"{shared} of the {len(part)} images of '{name}' are also training images.",
            )

    def repeatable(self) -> None:
        again = self.dataset.build(self.data_dir).load()
        for first, second in zip(_arrays(self.data), _arrays(again), strict=True):
            require(
                np.array_equal(first, second, equal_nan=True),
                "Loading it twice gives different data, so a saved run could not be tested again. "
                "Draw from a generator with a fixed seed, not from the global one.",
            )

    def fetch(self) -> None:
        for path in self.dataset.build(self.data_dir).fetch():
            require(Path(path).exists(), f"fetch lists {path}, which does not exist.")


def _arrays(data: Scene | ImageData) -> list[Any]:
    if isinstance(data, Scene):
        return [data.read(next(data.strips())), 0 if data.labels is None else data.labels]
    return [a for part in (data.train, *data.tests.values()) for a in (part.images, part.labels)]
