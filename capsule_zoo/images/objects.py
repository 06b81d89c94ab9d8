"""Images that a program holds: arrays, tensors and torch data sets."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.memory import require_memory
from capsule_zoo.images.arrays import put_channels_first, read_arrays
from capsule_zoo.images.samples import unit_range
from capsule_zoo.images.sets import ImageData
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.world import own_randomness

_READ_AGAIN = 256
_KEYS = (("image", "img", "pixel_values"), ("label", "labels", "target"))


def gather_images(data: Any, test: Any, origin: str, channels: int | None = None) -> ImageData:
    """Read ``data``, and ``test`` if it is not None, by the rules of an ``.npz`` file.

    Each is a pair of images and labels, or a data set of such pairs. ``data`` may also be a
    mapping with the file's keys. Floats of an unknown scale are kept as they are.
    """
    is_keyed = isinstance(data, Mapping)
    arrays = {key: as_array(value) for key, value in data.items()} if is_keyed else {}
    with own_randomness(torch.device("cpu")):
        torch.default_generator.manual_seed(0)  # The run knows its data again by its values.
        if not is_keyed:
            arrays["x_train"], arrays["y_train"] = _read_part(data)
        if test is not None:
            arrays["x_test"], arrays["y_test"] = _read_part(test)
        is_random = not is_keyed and _is_random(data, arrays["x_train"])
    found = read_arrays(arrays, Path(origin), need_labels=True, channels=channels, any_scale=True)
    _require_one_scale(found)
    if is_random:
        if test is None:
            notice("This data set distorts its images at random, those that are tested on too.")
        white = float(unit_range(torch.from_numpy(found.train.images[:_READ_AGAIN])).max())
        gain = white / float(arrays["x_train"][:_READ_AGAIN].max() or 1)
        found.train.originals = np.arange(len(found.train))
        found.train.redraw = partial(_redraw, data, found.input_shape[0], gain)
    names, test_names = (_read_names(_unwrap(part)) for part in (data, test))
    if names and not test_names.items() <= names.items():
        raise InputError("data and test number their classes differently. Give both the same ones.")
    if names.keys() >= set(found.class_ids):
        found.class_names = {key: names[key] for key in found.class_ids}
        found.named = hasattr(_unwrap(data), "samples")  # It numbers the folders that it finds.
    return found


def _require_one_scale(data: ImageData) -> None:
    parts = [data.train, *data.tests.values()]
    if any(part.is_standardised for part in parts) and any(part.is_bounded for part in parts):
        wide, unit = ("training", "test") if data.train.is_standardised else ("test", "training")
        raise InputError(
            f"The {wide} images have a scale of their own, and the {unit} images lie in [0, 1] or "
            "are whole numbers up to 255. Give both the same Normalize, or scale both to [0, 1]."
        )


def _unwrap(data: Any) -> Any:
    return _unwrap(data.dataset) if isinstance(data, Subset) else data


def _read_names(data: Any) -> dict[int, str]:
    is_relabelled = getattr(data, "target_transform", None) is not None
    return {} if is_relabelled else dict(enumerate(map(str, getattr(data, "classes", ()))))


def as_array(values: Any) -> NDArray[Any]:
    """Return a tensor, a picture or a list as an array."""
    if isinstance(values, Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    elif isinstance(values, Image) and values.mode not in ("1", "L", "I;16", "I", "F"):
        values = values.convert("RGB")
    return np.asarray(values)


def is_pair(data: Any) -> bool:
    """Whether ``data`` is all the inputs and all the labels, and not a list of samples."""
    return isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple)


def _read_part(part: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    if is_pair(part):
        images, labels = part
        return _stack(images) if isinstance(images, list) else as_array(images), as_array(labels)
    if isinstance(part, IterableDataset):
        return _read_samples(part)
    if isinstance(part, np.ndarray | Tensor | str) or not hasattr(part, "__getitem__"):
        raise InputError(
            f"Data from Python is a pair (images, labels) or a torch Dataset, but this is a "
            f"{type(part).__name__}. Of a DataLoader, pass its .dataset."
        )
    return _read_samples(part[index] for index in range(len(part)))


def _read_samples(samples: Iterable[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = [], []
    for count, sample in enumerate(samples):
        if isinstance(sample, Mapping):
            sample = [sample[key] for keys in _KEYS for key in keys if key in sample]
        if not isinstance(sample, tuple | list) or len(sample) < 2:
            raise InputError(
                f"Sample {count} of the data set is no pair of an image and its label. Return "
                "(image, label), or a mapping with those keys."
            )
        images.append(as_array(sample[0]))
        labels.append(sample[1])
        if count % 1024 == 1023:  # Converting them takes a few copies.
            what = f"A data set of over {count:,} such images"
            require_memory(4 * count * images[0].nbytes, what, "Use fewer or smaller images.")
    return _stack(images), _stack(labels)


def _stack(items: list[Any]) -> NDArray[Any]:
    arrays = [as_array(item) for item in items]
    if len(shapes := {array.shape for array in arrays}) != 1:
        found = f"has samples shaped {' and '.join(map(str, sorted(shapes)[:2]))}"
        raise InputError(f"The data {found if shapes else 'is empty'}. Give samples of one size.")
    return np.stack(arrays)


def _is_random(data: Any, images: NDArray[Any]) -> bool:
    if is_pair(data) or isinstance(data, IterableDataset):
        return False
    again, _ = _read_samples(data[index] for index in range(min(len(data), _READ_AGAIN)))
    return not np.array_equal(again, images[:_READ_AGAIN])


def _redraw(
    data: Any, channels: int, gain: float, places: Tensor, labels: Tensor
) -> Callable[[Tensor], Batch]:
    def draw(rows: Tensor) -> Batch:
        images, _ = _read_samples(data[index] for index in places[rows].tolist())
        images = np.ascontiguousarray(put_channels_first(images, "The data set", channels))
        return Batch(gain * torch.from_numpy(images).to(labels.device, torch.float32), labels[rows])

    return draw
