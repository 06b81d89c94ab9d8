"""Cubes stored as bands x pixels, as unmixing benchmarks are."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import notice
from capsule_zoo_datasets.readers.entries import Entries, Entry, nearest, number, plain

_ROWS, _COLS = "n?rows?|n?lines|h|height|nr", "n?cols?|columns|n?samples|w|width|nc"
_CUBE_NAMES = ("y", "v", "x", "cube", "data", "hsi")
# One order of pixels must make the image this much smoother to overrule the format's own.
_CLEARLY_SMOOTHER = 0.8


def unflattened(path: Path, entries: Entries, column_major: bool) -> Entries:
    """Give a flattened cube, and any label vector beside it, their rows and columns back."""
    tables = [name for name, entry in entries.items() if len(entry.lengths) == 2]
    if not tables:
        return entries
    rows, cols = (number(nearest(entries, tables[0], pattern)) or 0.0 for pattern in (_ROWS, _COLS))
    if not all(length >= 2 and length.is_integer() for length in (rows, cols)):
        return entries
    grid, pixels = (int(rows), int(cols)), int(rows) * int(cols)
    largest = max((math.prod(e.lengths) for e in entries.values() if len(e.lengths) > 2), default=0)
    flat = [
        name
        for name in tables
        if pixels in entries[name].lengths and math.prod(entries[name].lengths) > largest
    ]
    # Abundances are materials x pixels too, so a cube goes by its name if it can.
    cubes = [name for name in flat if plain(name) in _CUBE_NAMES] or flat
    if not cubes:
        return entries
    vectors = [name for name, entry in entries.items() if entry.lengths == (pixels,)]
    spectra = {name: _pixels_first(entries[name], pixels) for name in cubes + vectors}
    is_benchmark = nearest(entries, tables[0], "nrow") is not None
    if is_benchmark and column_major:
        by_columns = True
    else:
        by_columns = _runs_down_columns(spectra[cubes[0]], grid, column_major or is_benchmark)
        order = "column by column" if by_columns else "row by row"
        notice(f"{path}: '{cubes[0]}' is read as {grid[0]} x {grid[1]} pixels, listed {order}.")
    restored = {name: entry for name, entry in entries.items() if name not in flat}
    for name, values in spectra.items():
        image = values.reshape(*grid, -1, order="F" if by_columns else "C")
        dimensions = ("rows", "cols", "bands") if name in cubes else ()
        restored[name] = Entry(
            image if name in cubes else image[..., 0], entries[name].attributes, dimensions
        )
    return restored


def _pixels_first(entry: Entry, pixels: int) -> NDArray[Any]:
    assert entry.data is not None
    values = entry.data[...].reshape(entry.lengths)
    return values.T if values.shape[-1] == pixels else values


def _runs_down_columns(spectra: NDArray[Any], grid: tuple[int, int], usual: bool) -> bool:
    """Neighbours are alike: a column's length apart if pixels run down columns, else a row's."""
    band = np.nan_to_num(spectra[:, spectra.shape[1] // 2].astype(np.float64))
    down, across = (np.abs(band[lag:] - band[:-lag]).mean() for lag in grid)
    return bool(across >= down * _CLEARLY_SMOOTHER if usual else down < across * _CLEARLY_SMOOTHER)
