"""Bringing a georeferenced label map onto the scene's grid."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.georeference import Points, apply_transform, parse_crs, to_pixels
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.labels.classes import Ids, LabelMap
from capsule_zoo.scenes.labels.rasters import raster_labels
from capsule_zoo.scenes.scene import Scene, Transform

# A finer map is sampled up to this many times along each side of a pixel, for the vote.
_MAX_VOTES = 16
# Two grids that share their system may be warped in any, and GDAL needs one.
_ANY_CRS = "EPSG:3857"

Window = tuple[slice, slice]


@dataclass(frozen=True)
class _Grid:
    shape: tuple[int, ...]
    transform: Transform
    crs: str

    def crop(self, window: Window, votes: int = 1) -> "_Grid":
        """Return a window, with each pixel cut into ``votes`` x ``votes``."""
        rows, cols = window
        x, y = apply_transform(self.transform, np.array([cols.start, rows.start], np.float64))
        _, x_col, x_row, _, y_col, y_row = np.divide(self.transform, votes)
        shape = (rows.stop - rows.start) * votes, (cols.stop - cols.start) * votes
        return _Grid(shape, (x, x_col, x_row, y, y_col, y_row), self.crs)

    def project(self, other: "_Grid", path: Path) -> Points:
        """Return where 33 x 33 points spread over this grid lie, in the other's pixels."""
        rows, cols = self.shape
        lattice = np.stack(np.meshgrid(np.linspace(0, cols, 33), np.linspace(0, rows, 33)), -1)
        places = apply_transform(self.transform, lattice.reshape(-1, 2))
        target = Scene(np.empty((0, 0, 0)), crs=other.crs, transform=other.transform)
        return to_pixels(places, self.crs, target, path).reshape(lattice.shape)


def regrid_labels(path: Path, variable: Variable, shape: tuple[int, ...], scene: Scene) -> LabelMap:
    """Give each pixel the label at its centre or, from a finer map, the one covering most of it."""
    assert variable.transform is not None and scene.transform is not None
    is_shared = not scene.crs or (variable.crs or "scene").lower() == "scene"
    ours = _Grid(scene.shape[:2], scene.transform, _ANY_CRS if is_shared else str(scene.crs))
    theirs = _Grid(shape, variable.transform, _ANY_CRS if is_shared else str(variable.crs))
    pixels = ours.project(theirs, path)
    if shape == ours.shape and np.abs(pixels - ours.project(ours, path)).max() < 0.5:
        return raster_labels(path, variable, scene.class_names)
    source = _find_window(path, pixels, theirs, scene)
    labels = raster_labels(path, variable, scene.class_names, source)
    theirs = theirs.crop(source)
    votes = _count_votes(pixels, ours)
    covered = theirs if votes > 1 else ours
    target = _find_window(path, covered.project(ours, path), ours, scene)
    # GDAL's majority alone would count a label pixel that barely touches as a whole one.
    samples = _warp_ids(path, labels.ids, theirs, ours.crop(target, votes), "nearest")
    ids = np.zeros(ours.shape, np.int32)
    ids[target] = _warp_ids(path, samples, ours.crop(target, votes), ours.crop(target), "mode")
    if not ids.any():
        raise _no_overlap(path, scene)
    return replace(labels, ids=ids)


def _find_window(path: Path, pixels: Points, grid: _Grid, scene: Scene) -> Window:
    """Return the part of a grid that holds these positions, with a pixel to spare."""
    left, top = np.floor(pixels.min(axis=(0, 1)) - 1).clip(0, grid.shape[::-1])
    right, bottom = np.ceil(pixels.max(axis=(0, 1)) + 1).clip(0, grid.shape[::-1])
    if not (left < right and top < bottom):
        raise _no_overlap(path, scene)
    return slice(int(top), int(bottom)), slice(int(left), int(right))


def _no_overlap(path: Path, scene: Scene) -> InputError:
    return InputError(
        f"{path}: its labels do not overlap {scene.source}. Check that the two cover the same "
        "place; --labels-crs names the labels' coordinate system."
    )


def _count_votes(pixels: Points, grid: _Grid) -> int:
    """Return 1 for a map that is no finer, or else two samples for each of its pixels."""
    down = np.hypot(*(pixels[-1, 0] - pixels[0, 0])) / grid.shape[0]
    across = np.hypot(*(pixels[0, -1] - pixels[0, 0])) / grid.shape[1]
    finer = round(float(max(across, down)), 1)
    return min(math.ceil(2 * finer), _MAX_VOTES) if finer > 1 else 1


def _warp_ids(path: Path, ids: Ids, source: _Grid, target: _Grid, method: str) -> Any:
    from rasterio import Affine, warp

    return warp.reproject(
        ids,
        np.zeros(target.shape, np.int32),
        src_transform=Affine.from_gdal(*source.transform),
        src_crs=parse_crs(source.crs, path),
        dst_transform=Affine.from_gdal(*target.transform),
        dst_crs=parse_crs(target.crs, path),
        resampling=warp.Resampling[method],
    )[0]
