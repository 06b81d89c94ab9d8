"""Label maps that are arrays or pictures."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.axes import USUAL, has_columns_first, parse_axes
from capsule_zoo.scenes.io.limits import MAX_CLASSES, reading, require_room, shape_text
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.labels.classes import LabelMap, check_ids, is_background, number_names
from capsule_zoo.scenes.scene import Array, equals_stored

_MAX_COLOURS, _WHITE = 100, 0xFFFFFF


def find_plane(variable: Variable) -> Array | None:
    """Return the variable as (rows, cols), or as (rows, cols, colour), if it can be labels."""
    data, shape = variable.data, variable.data.shape
    if len(shape) == 2:
        return rearrange(data, (1, 0)) if has_columns_first(variable) else data
    order = parse_axes(variable.axes)
    for depth in (1, 3, 4) if data.dtype == np.uint8 else (1,):
        for axis in [order.index("bands")] if order else (2, 0, 1):
            if shape[axis] == depth:
                grid = [order.index(n) for n in USUAL[:2]] if order else sorted({0, 1, 2} - {axis})
                return rearrange(data, [*grid, axis][: 2 + (depth > 1)])
    return None


def looks_like_classes(variable: Variable, unless_mask: bool = False) -> bool:
    """Say whether an array holds a few whole numbers, and not a measurement or a picture."""
    plane = find_plane(variable)
    if plane is None or len(plane.shape) != 2:
        return False
    values = np.unique(plane[...])
    values = values[~_is_nodata(values, variable)]
    is_mask = unless_mask and values.max(initial=0) == 1
    return len(values) <= MAX_CLASSES and not is_mask and not (values % 1).any()


def _is_nodata(values: NDArray[Any], variable: Variable) -> NDArray[np.bool_]:
    missing = ~np.isfinite(values) | np.isin(values, variable.fills)
    return missing if variable.nodata is None else missing | equals_stored(values, variable.nodata)


def read_raster(
    path: Path,
    variable: Variable,
    known: Mapping[int, str],
    window: tuple[slice, slice] = (slice(None), slice(None)),
) -> LabelMap:
    """Read a window of a variable as class ids. No-data and backgrounds become 0."""
    plane = find_plane(variable)
    if plane is None:
        raise InputError(
            f"{path}: an array of {shape_text(variable.data.shape)} is not a label map, which has "
            "one value or one colour for each pixel. If it is the cube, pass it to --data."
        )
    rows, cols = range(plane.shape[0])[window[0]], range(plane.shape[1])[window[1]]
    require_room(path, len(rows) * len(cols) * 16)
    values = np.asarray(plane[window])
    if values.ndim == 3:
        colours = values[..., :3] * values[..., 3:].all(axis=2, keepdims=True)
        if (colours != colours[..., :1]).any():
            return _number_colours(path, colours, known)
        values = colours[..., 0]
    missing = _is_nodata(values, variable)
    names = {i: name for i, name in variable.class_names.items() if i > 0}
    ids = check_ids(path, np.where(missing, 0, values), names)
    zeros = np.count_nonzero((values == 0) & ~missing)
    # Where another value marks most of what is unlabelled, 0 is probably a class.
    is_outnumbered = 2 * zeros < np.count_nonzero(ids == 0)
    zero_name = variable.class_names.get(0)
    if zeros and (is_outnumbered if zero_name is None else not is_background(zero_name)):
        raise InputError(
            f"{path}: 0 seems to be a class ({zero_name or 'another value is the background'}), "
            "but it means unlabelled. Number the classes from 1, or make 0 the only background "
            "and call it Unclassified."
        )
    return LabelMap(ids, names)


def _number_colours(path: Path, picture: NDArray[Any], known: Mapping[int, str]) -> LabelMap:
    """Each colour is a class, named by its hex code. Black is unlabelled."""
    packed = picture.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    colours = np.unique(packed)
    if len(colours) > _MAX_COLOURS:
        raise InputError(
            f"{path}: it has {len(colours):,} colours, over the limit of {_MAX_COLOURS}, so it was "
            "probably smoothed, resized or saved as JPEG. Export it with one flat colour a class."
        )
    if colours[0] != 0 and colours[-1] == _WHITE:
        raise InputError(
            f"{path}: it has white but no black, so white may be a class or the background. Make "
            "a background black or transparent, or give the class another colour."
        )
    codes = [f"#{colour:06x}" for colour in colours]
    found = number_names(path, codes, [code for code in codes if code != "#000000"], known)
    return LabelMap(found.ids[np.searchsorted(colours, packed)], found.names, ids_from_names=True)


def read_picture(path: Path) -> Variable:
    """Read a PNG, BMP or GIF. Palette indices and grey levels are ids, and stay as they are."""
    from PIL import Image

    # From a file, Pillow would allocate whatever length a damaged chunk claims.
    require_room(path, path.stat().st_size)
    with reading(path), warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(path.read_bytes()))
        require_room(path, image.width * image.height * 16)
        values = np.asarray(image)
    if values.shape[2:] == (2,):
        values = values[..., 0] * (values[..., 1] > 0)
    return Variable(values, ",".join(USUAL[: values.ndim]))
