"""Bringing a label raster onto the scene's grid."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.georeference import Points, apply_transform, parse_crs, to_pixels
from capsule_zoo.scenes.io.axes import Order
from capsule_zoo.scenes.io.limits import shape_text
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.labels.classes import Ids, LabelMap, require_overlap
from capsule_zoo.scenes.labels.rasters import find_plane, read_raster
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import Block

# A finer map is sampled up to this many times along each side of a pixel, for the vote.
_MAX_VOTES = 16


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
