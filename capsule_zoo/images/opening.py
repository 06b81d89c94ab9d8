"""Opening a user's own images, at a size that suits the model."""

from collections.abc import Sequence

import numpy as np
import torch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo._base.memory import TRAINING_BYTES, measure_sample_bytes, total_memory
from capsule_zoo.contracts import InputShape
from capsule_zoo.images import folders
from capsule_zoo.images.arrays import holds_images, read_arrays
from capsule_zoo.images.sets import ImageData
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.summary import count_parameters
from capsule_zoo.registry.config import Sections
from capsule_zoo.scenes.io.arrays import read_npz
from capsule_zoo.scenes.io.band_files import holds_bands

_LONGER_SIDES = (224, 160, 128, 96, 64, 48, 32)
# A capsule model's time grows with its memory, so a fixed budget also keeps a default run short.
_STEP_BYTES = 10**9
_USUAL_BATCH = 32


def is_image_source(path: StrPath) -> bool:
    """Whether ``path`` is a folder of pictures, one picture, or an ``.npz`` of images."""
    path = user_path(path)
    if path.is_dir():
        return any(map(folders.is_picture, folders.list_files(path))) and not holds_bands(path)
    if path.suffix.lower() == ".npz":
        return holds_images(path)
    return path.is_file() and path.suffix.lower() in folders.PICTURE_SUFFIXES


def open_images(
    path: StrPath,
    *,
    need_labels: bool = True,
    channels: int | None = None,
    size: int | Sequence[int] | None = None,
) -> ImageData:
    """Read a folder of pictures, one picture, or an ``.npz``.

    Args:
        path: A folder has a folder per class, optionally under ``train`` and ``test``.
        need_labels: If false, labels are not read, and ``train`` holds every image with its name.
        channels: The number that a trained model takes. Grey is converted to and from colour
            where nothing is lost.
        size: The side, or height and width, to resize picture files to. By default they must agree.
    """
    path = user_path(path)
    if size is not None:
        size = (size, size) if isinstance(size, int) else (size[0], size[1])
    if size is not None and min(size) < 1:
        raise InputError(f"The image size must be at least 1x1, but got {size[0]}x{size[1]}.")
    if path.is_dir() or path.suffix.lower() != ".npz":
        return folders.read_pictures(path, need_labels=need_labels, channels=channels, size=size)
    data = read_arrays(read_npz(path), path, need_labels=need_labels, channels=channels)
    _, height, width = data.input_shape
    if size not in (None, (height, width)):
        raise InputError(
            f"{path}: its images are {height}x{width}, and only picture files are resized. "
            "Resize the arrays, or leave the image size out."
        )
    return data


def choose_image_size(
    source: StrPath, sections: Sections, shape: InputShape | None = None
) -> tuple[int, int] | None:
    """Return the largest height and width that suit the model and the memory, and say so.

    None means that the source is no folder of pictures, or that they can stay as they are.
    ``shape`` is that of a model which is built already.
    """
    path = user_path(source)
    if not (path.is_dir() and is_image_source(path)):
        return None
    if shape is not None:
        return shape[1], shape[2]
    sizes, classes = folders.survey_pictures(path)
    height, width = (int(side) for side in np.median(sizes, axis=0))
    shares = [side / max(height, width) for side in _LONGER_SIDES if side < max(height, width)]
    smaller = [(max(1, round(height * share)), max(1, round(width * share))) for share in shares]
    blueprint = Blueprint.from_sections(sections, data_kind="image")
    chosen = (height, width)
    for size in [chosen, *smaller]:
        if not blueprint.fits((3, *size), classes):
            break
        chosen = size
        if _is_affordable(blueprint, (3, *size), classes, len(sizes)):
            break
    if set(sizes) == {chosen}:
        return None
    found = f"{height}x{width}" if len(set(sizes)) == 1 else "of several sizes"
    notice(
        f"{path}: its pictures are {found}, and are resized to {chosen[0]}x{chosen[1]} for the "
        f"model '{blueprint.model.name}'. For another size: --set data.image_size=HEIGHT,WIDTH"
    )
    return chosen


def _is_affordable(blueprint: Blueprint, shape: InputShape, classes: int, count: int) -> bool:
    """Whether a training step and the pictures themselves leave room in memory."""
    try:
        with torch.device("meta"):
            outline = blueprint.model.build(shape, classes, blueprint.parts)
            labels = torch.zeros(2, dtype=torch.int64)
            per_sample = measure_sample_bytes(outline, torch.zeros(2, *shape), labels)
    except Exception:  # A plugin need not run without data.
        return max(shape[1:]) <= 64
    step = TRAINING_BYTES * count_parameters(outline) + _USUAL_BATCH * per_sample
    pictures = count * int(np.prod(shape))
    memory = total_memory()
    return step <= _STEP_BYTES and (memory is None or 3 * (step + pictures) <= memory)
