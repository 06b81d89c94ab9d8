"""Data that a program passes in place of a path."""

import os
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo.images import ImageData
from capsule_zoo.images.arrays import read_arrays
from capsule_zoo.images.objects import as_array, gather_images, is_pair
from capsule_zoo.scenes.scene import Scene

IN_MEMORY = "in-memory"
"""What a config says in place of the path of such data."""


def is_in_memory(data: object) -> bool:
    """Whether this is data, and not a path or a name, or several."""
    names = data if isinstance(data, list | tuple) else [data]
    return data is not None and not all(isinstance(name, str | os.PathLike) for name in names)


def open_unlabelled(values: Any, is_cube: bool, channels: int) -> Scene | ImageData:
    """Return an array to predict."""
    array = as_array(values)
    if not is_cube:
        how: dict[str, Any] = {"need_labels": False, "channels": channels, "any_scale": True}
        return read_arrays({"images": array}, Path(IN_MEMORY), **how)
    if array.ndim != 3:
        raise InputError(f"A cube is (rows, cols, bands), but this is {array.shape}. Reshape it.")
    return Scene(array, source=IN_MEMORY)


def open_in_memory(data: Any, test: Any = None, channels: int | None = None) -> Scene | ImageData:
    """Return a cube with its label map as a scene, and all else as images."""
    if is_pair(data) and getattr(data[0], "ndim", 0) == 3:
        cube, labels = map(as_array, data)
        is_map = labels.shape == cube.shape[:2] and labels.dtype.kind in "iu" and labels.min() >= 0
        # One-hot rows are told apart as in an archive: no map has one labelled pixel in each row.
        if is_map and not (labels.sum(axis=1) == 1).all():
            data = Scene(cube, labels=labels, source=IN_MEMORY)
    if not isinstance(data, Scene | ImageData):
        return gather_images(data, test, IN_MEMORY, channels)
    if test is not None:
        raise InputError("test= goes with images in arrays or a Dataset. Use split= here.")
    return data
