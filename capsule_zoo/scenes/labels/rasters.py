"""Label maps that are arrays or pictures, and bringing them onto the scene's grid."""

import io
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.georeference import Points, apply_transform, parse_crs, to_pixels
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.axes import USUAL, Order, has_columns_first, parse_axes
from capsule_zoo.scenes.io.limits import MAX_CLASSES, reading, require_room, shape_text
from capsule_zoo.scenes.io.reader import ReadOptions, Variable
from capsule_zoo.scenes.labels.classes import (
    Ids,
    LabelMap,
    check_ids,
    is_background,
    number_names,
    require_overlap,
)
from capsule_zoo.scenes.labels.legend import collect_colours, keep_telling
from capsule_zoo.scenes.scene import Array, Scene, equals_stored
from capsule_zoo.scenes.windows import Block

_MAX_COLOURS, _WHITE = 100, 0xFFFFFF
# A finer map is sampled up to this many times along each side of a pixel, for the vote.
_MAX_VOTES = 16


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
    used = {*np.unique(ids).tolist(), *names} if variable.class_colours else ()
    return LabelMap(ids, names, colours=keep_telling(variable.class_colours, used))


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
    ids = found.ids[np.searchsorted(colours, packed)]
    return replace(found, ids=ids, colours=collect_colours(found.names.items()))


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
    levels = image.getpalette() or []
    table = dict(enumerate(zip(levels[::3], levels[1::3], levels[2::3], strict=True)))
    return Variable(values, ",".join(USUAL[: values.ndim]), class_colours=table)


def fit_raster(
    path: Path, variable: Variable, scene: Scene, options: ReadOptions, order: Order
) -> LabelMap:
    """Return the labels of a raster that is georeferenced, or has the scene's rows and columns."""
    plane, grid = find_plane(variable), scene.shape[:2]
    shape = grid if plane is None else plane.shape[:2]
    if variable.transform and scene.transform:
        crs = options.labels_crs or variable.crs or "scene"
        if not scene.crs or crs.lower() == "scene":
            crs = "EPSG:3857"  # Grids that share a system may be warped in any, and GDAL needs one.
            scene = replace(scene, crs=crs)
        theirs = Scene(np.empty((*shape, 0)), crs=crs, transform=variable.transform)
        return _regrid(path, variable, theirs, scene)
    swapped = ",".join({"rows": "cols", "cols": "rows"}.get(axis, axis) for axis in order)
    turn = f"transposed. Pass --axes {swapped} to turn the cube to match, or transpose the labels"
    if shape != grid:
        advice = f"They fit only when {turn}" if shape == grid[::-1] else "Georeference both"
        raise InputError(
            f"{path}: the labels are {shape_text(shape)}, but the cube in {scene.source} is "
            f"{shape_text(grid)} (rows x cols). {advice}."
        )
    labels = read_raster(path, variable, scene.class_names)
    if grid == grid[::-1] and options.labels and not options.axes and _is_turned(labels.ids, scene):
        raise InputError(
            f"{path}: its classes match the spectra of {scene.source} far better when {turn}. To "
            f"use them as they are, pass --axes {','.join(order)}."
        )
    return labels


def _is_turned(ids: Ids, scene: Scene) -> bool:
    """Say whether a square map's classes explain little of the spectra, and its transpose much."""
    rows = np.unique(np.linspace(0, len(ids) - 1, 32).astype(int))
    block = np.concatenate([scene.read(slice(row, row + 1)) for row in rows])
    valid, shares = scene.valid(block), []
    for classes in (ids[rows], ids.T[rows]):
        chosen = valid & (classes > 0)
        spectra, members = block[chosen][:, scene.usable_bands].astype(np.float64), classes[chosen]
        groups = [spectra[members == class_id] for class_id in np.unique(members)]
        if not 2 < len(groups) < len(members) / 10 or not spectra.var(axis=0).any():
            return False
        within = sum(len(group) * group.var(axis=0).sum() for group in groups) / len(members)
        shares.append(within / spectra.var(axis=0).sum())
    return bool(shares[0] > 0.6 and shares[1] < 0.6 * shares[0])


def _regrid(path: Path, variable: Variable, theirs: Scene, ours: Scene) -> LabelMap:
    """Give each pixel the label at its centre or, from a finer map, the one covering most of it."""
    rows, cols, _ = ours.shape
    pixels, same = _project(path, ours, theirs), _project(path, ours, ours)
    if theirs.shape[:2] == (rows, cols) and np.abs(pixels - same).max() < 0.5:
        return read_raster(path, variable, ours.class_names)
    source = _find_window(path, pixels, theirs)
    labels = read_raster(path, variable, ours.class_names, source)
    down = math.dist(pixels[-1, 0], pixels[0, 0]) / rows
    finer = round(max(down, math.dist(pixels[0, -1], pixels[0, 0]) / cols), 1)
    votes = min(math.ceil(2 * finer), _MAX_VOTES) if finer > 1 else 1
    theirs = _crop(theirs, source)
    target = _find_window(path, _project(path, theirs, ours) if votes > 1 else same, ours)
    # GDAL's majority alone would count a label pixel that barely touches as a whole one.
    samples = _warp(path, labels.ids, theirs, _crop(ours, target, votes), "nearest")
    ids = np.zeros((rows, cols), np.int32)
    ids[target] = _warp(path, samples, _crop(ours, target, votes), _crop(ours, target), "mode")
    require_overlap(path, ids.any())
    return replace(labels, ids=ids)


def _project(path: Path, grid: Scene, other: Scene) -> Points:
    """Return where 33 x 33 points spread over a grid lie, in the other's pixels."""
    lattice = np.stack(np.meshgrid(*(np.linspace(0, n, 33) for n in grid.shape[1::-1])), -1)
    places = apply_transform(grid.transform or (), lattice.reshape(-1, 2))
    return to_pixels(places, grid.crs, other, path).reshape(lattice.shape)


def _find_window(path: Path, pixels: Points, grid: Scene) -> Block:
    """Return the part of a grid that holds these positions, with a pixel to spare."""
    left, top = np.floor(pixels.min(axis=(0, 1)) - 1).clip(0, grid.shape[1::-1])
    right, bottom = np.ceil(pixels.max(axis=(0, 1)) + 1).clip(0, grid.shape[1::-1])
    require_overlap(path, left < right and top < bottom)
    return slice(int(top), int(bottom)), slice(int(left), int(right))


def _crop(grid: Scene, window: Block, votes: int = 1) -> Scene:
    """Return the grid of a window, with each pixel cut into ``votes`` x ``votes``."""
    x, y = apply_transform(grid.transform or (), np.array([window[1].start, window[0].start]))
    _, x_col, x_row, _, y_col, y_row = np.divide(grid.transform or (), votes)
    empty = np.empty([(run.stop - run.start) * votes for run in window] + [0])
    return Scene(empty, crs=grid.crs, transform=(x, x_col, x_row, y, y_col, y_row))


def _warp(path: Path, ids: Ids, source: Scene, target: Scene, method: str) -> Any:
    from rasterio import Affine, warp

    return warp.reproject(
        ids,
        np.zeros(target.shape[:2], np.int32),
        src_transform=Affine.from_gdal(*source.transform or ()),
        src_crs=parse_crs(str(source.crs), path),
        dst_transform=Affine.from_gdal(*target.transform or ()),
        dst_crs=parse_crs(str(target.crs), path),
        resampling=warp.Resampling[method],
    )[0]
