"""The checks of a data set."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo.images import ImageData
from capsule_zoo.scenes import Scene
from capsule_zoo.testing.checks.suite import Finding, Suite, require


class DatasetChecks(Suite):
    @cached_property
    def loaded(self) -> Scene | ImageData:
        return self.component.build(self.data).load()

    def check_loads(self) -> None:
        otherwise = f"load must return a Scene or ImageData, but gave {type(self.loaded).__name__}."
        require(isinstance(self.loaded, Scene | ImageData), otherwise)

    def check_values(self) -> None:
        data = self.loaded
        if isinstance(data, Scene):
            require(len(data.cube.shape) == 3, "Its cube must be (rows, cols, bands).")
            for name in ("wavelengths", "good_bands"):
                values, bands = getattr(data, name), data.shape[2]
                require(values is None or len(values) == bands, f"It needs {bands} {name}.")
            has_data = any(data.valid(data.read(rows)).any() for rows in data.strips())
            require(has_data, "No pixel of its cube has data in all its good bands.")
            return
        for name, part in {"train": data.train, **data.tests}.items():
            require(len(part), f"Its set '{name}' is empty.")
            shape, low, high = part.images.shape[1:], part.images.min(), part.images.max()
            require(shape == data.input_shape, f"'{name}' holds {shape}, not {data.input_shape}.")
            span = f"Float images must lie in [0, 1], but '{name}' spans {low:g} to {high:g}."
            require(part.images.dtype == np.uint8 or (low >= 0 and high <= 1), span)

    def check_labels(self) -> None:
        data = self.loaded
        if isinstance(data, ImageData):
            ids = list(data.class_ids)
            require(ids == sorted(set(ids)), f"Its class_ids must ascend, but are {ids}.")
            for name, part in {"train": data.train, **data.tests}.items():
                rule = f"The labels of '{name}' must index class_ids, from 0 to {len(ids) - 1}."
                require(np.isin(part.labels, range(len(ids))).all(), rule)
            return
        if data.labels is None:
            raise Finding("It has no labels, so training on it needs --labels.", "warning")
        rule = f"Its cube must be (rows, cols, bands), and its labels are {data.labels.shape}."
        require(data.labels.shape == data.shape[:2], rule)
        are_ids = data.labels.dtype.kind in "iu" and data.labels.min() >= 0 and data.labels.any()
        require(are_ids, "Its labels must be positive integers, with 0 for an unlabelled pixel.")

    def check_separate_test_set(self) -> None:
        data = self.loaded
        if isinstance(data, Scene) or not data.tests:
            raise Finding("It has no test set of its own, so training splits it.", "skipped")
        seen = {hash(image.tobytes()) for image in data.train.images}
        for name, part in data.tests.items():
            shared = sum(hash(image.tobytes()) in seen for image in part.images)
            otherwise = f"{shared} of the {len(part)} images of '{name}' are also training images."
            require(shared <= 0.01 * len(part), otherwise)  # A few duplicates are common.

    def check_repeatable(self) -> None:
        again = self.component.build(self.data).load()
        for first, second in zip(_list_arrays(self.loaded), _list_arrays(again), strict=True):
            otherwise = "Loading it twice gives other data. Use a generator with a fixed seed."
            require(np.array_equal(first, second, equal_nan=True), otherwise)

    def check_fetch(self) -> None:
        for path in self.component.build(self.data).fetch():
            require(Path(path).exists(), f"fetch lists {path}, which does not exist.")


def _list_arrays(data: Scene | ImageData) -> list[Any]:
    if isinstance(data, Scene):
        return [data.read(next(data.strips())), 0 if data.labels is None else data.labels]
    return [a for part in (data.train, *data.tests.values()) for a in (part.images, part.labels)]
