"""Label maps that are arrays or pictures."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.arrays import rearranged, whole
from capsule_zoo.scenes.io.axes import USUAL, axis_order, has_columns_first
from capsule_zoo.scenes.io.limits import MAX_CLASSES, require_memory, require_plausible, shape_text
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.labels.classes import LabelMap, check_ids, is_background, number_names
from capsule_zoo.scenes.scene import Array, equals_stored

MAX_COLOURS = 100
_WHITE = 0xFFFFFF


def label_plane(variable: Variable) -> Array | None:
    """Return the variable as (rows, cols), or as (rows, cols, colour), if it can be labels."""
    data, shape = variable.data, variable.data.shape
    if len(shape) == 2:
        return rearranged(data, (1, 0)) if has_columns_first(variable) else data
    order = axis_order(variable.axes or "")
    for depth in (1, 3, 4) if data.dtype == np.uint8 else (1,):
        for axis in [order.index("bands")] if order else (2, 0, 1):
            if shape[axis] == depth:
                grid = [order.index(n) for n in USUAL[:2]] if order else sorted({0, 1, 2} - {axis})
                return rearranged(data, [*grid, axis][: 2 + (depth > 1)])
    return None


def looks_like_classes(variable: Variable, plane: Array) -> bool:
    """Say whether a plane holds a few whole numbers, and not a measurement or a picture."""
    if len(plane.shape) != 2:
        return False
    values = np.unique(whole(plane))
    values = values[~_is_nodata(values, variable)]
    return len(values) <= MAX_CLASSES and bool((values == np.round(values)).all())


def _is_nodata(values: NDArray[Any], variable: Variable) -> NDArray[np.bool_]:
    missing = ~np.isfinite(values)
    return missing if variable.nodata is None else missing | equals_stored(values, variable.nodata)


def raster_labels(
    path: Path,
    variable: Variable,
    known: Mapping[int, str],
    window: tuple[slice, slice] = (slice(None), slice(None)),
) -> LabelMap:
    """Read a window of a variable as class ids. No-data and backgrounds become 0."""
    plane = label_plane(variable)
    if plane is None:
        raise InputError(
            f"{path}: an array of {shape_text(variable.data.shape)} is not a label map, which has "
            "one value or one colour for each pixel. If it is the cube, pass it to --data."
        )
    rows, cols = range(plane.shape[0])[window[0]], range(plane.shape[1])[window[1]]
    require_memory(path, len(rows) * len(cols) * 16)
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
            "but it means unlabelled. Number the classes from 1, or use one value for no label."
        )
    return LabelMap(ids, names)


def _number_colours(path: Path, picture: NDArray[Any], known: Mapping[int, str]) -> LabelMap:
    """Each colour is a class, named by its hex code. Black is unlabelled."""
    packed = picture.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    colours = np.unique(packed)
    if len(colours) > MAX_COLOURS:
        raise InputError(
            f"{path}: it has {len(colours):,} colours, over the limit of {MAX_COLOURS}, so it was "
            "probably smoothed, resized or saved as JPEG. Export it with one flat colour a class."
        )
    if colours[0] != 0 and colours[-1] == _WHITE:
        raise InputError(
            f"{path}: it has white but no black, so white may be a class or the background. Make "
            "a background black or transparent, or give the class another colour."
        )
    codes = [f"#{colour:06x}" for colour in colours]
    numbered, names = number_names(path, [code for code in codes if code != "#000000"], known)
    ids = np.array([numbered.get(code, 0) for code in codes], np.int32)
    return LabelMap(ids[np.searchsorted(colours, packed)], names, ids_from_names=True)


def read_picture(path: Path) -> Variable:
    """Read a PNG, BMP or GIF. Palette indices and grey levels are ids, and stay as they are."""
    from PIL import Image, UnidentifiedImageError

    # From a file, Pillow would allocate whatever length a damaged chunk claims.
    require_memory(path, path.stat().st_size)
    content = io.BytesIO(path.read_bytes())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(content, formats=("PNG", "BMP", "GIF"))
        except UnidentifiedImageError:
            raise ValueError("its header is not that of a picture") from None
    with image:
        require_plausible(path, image.width * image.height)
        require_memory(path, image.width * image.height * 16)
        values = np.asarray(image)
    if values.shape[2:] == (2,):
        values = values[..., 0] * (values[..., 1] > 0)
    return Variable(values, ",".join(USUAL[: values.ndim]))
