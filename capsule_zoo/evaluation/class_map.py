"""Any tool's classified raster, read a strip at a time: its classes, and how much each covers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RectBivariateSpline

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.text import class_name
from capsule_zoo.scenes.georeference import measure_pixels
from capsule_zoo.scenes.io.limits import MAX_CLASSES, list_first
from capsule_zoo.scenes.io.reader import list_variables
from capsule_zoo.scenes.labels.classes import is_background
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.labels.rasters import find_plane
from capsule_zoo.scenes.scene import Array, Scene, equals_stored

NO_DATA = -1
SQUARE_METRES_PER_HECTARE = 1e4

_READ_BYTES, _STRIP_PIXELS = 32 << 20, 1 << 20
# Pixel areas are measured at so many places along each side, and interpolated between them.
_LATTICE = 17

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Cover:
    """How much of a map one class covers. ``ground`` is in hectares, or in pixels if unknown."""

    pixels: int
    ground: float


@dataclass(frozen=True, eq=False)
class ClassMap:
    """A map that stays on disk. Negative values and ``blanks`` have no data.

    Attributes:
        grid: A scene without bands, which holds the size, georeference and class names.
    """

    plane: Array
    grid: Scene
    blanks: tuple[float, ...] = ()

    @property
    def has_hectares(self) -> bool:
        """Whether the size of its pixels on the ground is known."""
        return self._hectares is not None

    @cached_property
    def covers(self) -> dict[int, Cover]:
        """What each class that occurs covers, by ascending id."""
        pixels, ground = Counter[int](), defaultdict[int, float](float)
        for rows, ids in self.read_strips():
            found, counts = np.unique(ids, return_counts=True)
            pixels.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
            if len(pixels) > MAX_CLASSES:
                raise self._refuse(f"over {MAX_CLASSES:,} different values")
            sizes = self.measure(rows, np.arange(ids.shape[1]), grid=True)
            if np.ndim(sizes):
                sums = np.bincount(np.searchsorted(found, ids.ravel()), sizes.ravel())
            else:
                sums = counts * sizes
            for key, size in zip(found.tolist(), sums.tolist(), strict=True):
                ground[key] += size
        if set(pixels) <= {NO_DATA}:
            raise self._refuse("no data at all")
        return {key: Cover(pixels[key], ground[key]) for key in sorted(pixels) if key != NO_DATA}

    @property
    def names(self) -> dict[int, str]:
        """A name for each class that occurs or that the file names."""
        named = self.grid.class_names
        return {key: class_name(key, named) for key in sorted({*self.covers, *named})}

    def read_strips(self) -> Iterator[tuple[NDArray[np.intp], Ids]]:
        """Yield the numbers of some rows and their ids, from top to bottom."""
        rows, cols = self.plane.shape
        read_rows = max(1, _READ_BYTES // (cols * self.plane.dtype.itemsize))
        step = max(1, _STRIP_PIXELS // cols)
        for top in range(0, rows, read_rows):
            stored = np.asarray(self.plane[top : top + read_rows, :])
            for start in range(0, len(stored), step):
                ids = self._as_ids(stored[start : start + step])
                yield top + start + np.arange(len(ids)), ids

    def read_at(self, pixels: NDArray[Any]) -> Ids:
        """Return the id at each of (n, 2) pixels row, column; ``NO_DATA`` beyond the map."""
        found = np.full(len(pixels), NO_DATA, np.int32)
        down, across = pixels.T
        is_beside = (across < 0) | (across >= self.plane.shape[1])
        for rows, ids in self.read_strips():
            here = (down >= rows[0]) & (down <= rows[-1]) & ~is_beside
            found[here] = ids[down[here] - rows[0], across[here]]
        return found

    def measure(self, rows: NDArray[Any], cols: NDArray[Any], *, grid: bool = False) -> Any:
        """Return the ground in some pixels, or in a ``grid`` of them; one number if all agree."""
        if isinstance(self._hectares, RectBivariateSpline):
            return self._hectares(rows, cols, grid=grid)
        return self._hectares or 1.0

    @cached_property
    def _hectares(self) -> RectBivariateSpline | float | None:
        down, across = (np.linspace(0, max(1, side - 1), _LATTICE) for side in self.plane.shape)
        areas = measure_pixels(self.grid, np.stack(np.meshgrid(across, down), -1).reshape(-1, 2))
        if areas is None:
            return None
        hectares = areas.reshape(_LATTICE, _LATTICE) / SQUARE_METRES_PER_HECTARE
        if not np.ptp(hectares):
            return float(hectares[0, 0])
        return RectBivariateSpline(down, across, hectares)

    def _as_ids(self, stored: NDArray[Any]) -> Ids:
        has_data = stored >= 0
        for blank in self.blanks:
            has_data &= ~equals_stored(stored, blank)
        with np.errstate(invalid="ignore"):
            ids = stored.astype(np.int32)
        if (is_odd := has_data & (ids != stored)).any():
            raise self._refuse(f"the value {stored[is_odd][0]:.10g}")
        ids[~has_data] = NO_DATA
        return ids

    def _refuse(self, content: str) -> InputError:
        return InputError(
            f"{self.grid.source}: holds {content}, so it is no map of class ids. Pass a "
            "classified raster, and name a value that means no data with --nodata."
        )


def open_class_map(path: Path, nodata: float | None = None, source: str = "") -> ClassMap:
    """Open a raster of class ids. ``nodata`` adds to what the file itself declares."""
    variables = open_labels(path).variables or {}
    planes = {name: find_plane(variable) for name, variable in variables.items()}
    flat = {name: p for name, p in planes.items() if p is not None and len(p.shape) == 2}
    if len(flat) != 1:
        raise InputError(
            f"{path}: is neither a run nor one band of class ids (its arrays: "
            f"{list_variables(variables)}). Pass a folder that `train` wrote, or a classified map."
        )
    ((name, plane),) = flat.items()
    variable, names = variables[name], variables[name].class_names
    declared = [value for value in (variable.nodata, nodata, *variable.fills) if value is not None]
    # Bare arrays and pictures cannot declare it, and there 0 is the usual background.
    is_blank = is_background(names[0]) if 0 in names else not (variable.transform or declared)
    blanks = (*declared, 0) if is_blank else tuple(declared)
    grid = Scene(
        np.empty((*plane.shape, 0)),
        source=source or str(path),
        class_names={key: name for key, name in names.items() if key not in blanks},
        crs=variable.crs,
        transform=variable.transform,
        envi_georeference=variable.envi_georeference,
    )
    found = ClassMap(plane, grid, blanks)
    if doubtful := [key for key in (0, 255, 65535) if key in found.covers and key not in names]:
        notice(f"{path}: {list_first(doubtful)} counts as a class. If it is no data, see --nodata.")
    return found
