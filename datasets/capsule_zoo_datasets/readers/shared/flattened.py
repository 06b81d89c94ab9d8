"""Cubes stored as bands x pixels, as unmixing benchmarks are."""

import math
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import notice
from capsule_zoo_datasets.readers.shared.entries import Entries, Entry, nearest, simplify

_ROWS, _COLS = "n?rows?|n?lines|h|height|nr", "n?cols?|columns|n?samples|w|width|nc"
# One order of pixels must make the image this much smoother to overrule the format's own.
_SMOOTHER = 0.8


def unflatten(path: Path, entries: Entries, column_major: bool) -> Entries:
    """Give a flattened cube, and any label vector beside it, their rows and columns back."""
    sizes = {name: e.lengths for name, e in entries.items()}
    table = next((name for name in sizes if len(sizes[name]) == 2), "")
    rows, cols = (nearest(entries, table, pattern).number() or 0.0 for pattern in (_ROWS, _COLS))
    if not all(length >= 2 and length.is_integer() for length in (rows, cols)):
        return entries
    grid, pixels = (int(rows), int(cols)), int(rows) * int(cols)
    largest = max((math.prod(size) for size in sizes.values() if len(size) > 2), default=0)
    flat = [n for n, s in sizes.items() if len(s) == 2 and pixels in s and math.prod(s) > largest]
    # Abundances are materials x pixels too, so a cube goes by its name if it can.
    cubes = [name for name in flat if simplify(name) in ("y", "v", "x", "cube", "data", "hsi")]
    if not (cubes := cubes or flat):
        return entries
    spectra = {}
    for name in cubes + [name for name in sizes if sizes[name] == (pixels,)]:
        values = entries[name].data[...].reshape(sizes[name])
        spectra[name] = values.T if values.shape[-1] == pixels else values
    is_benchmark = nearest(entries, table, "nrow").data is not None
    by_columns = is_benchmark or column_major
    if not (is_benchmark and column_major):
        # Neighbours are alike: a column's length apart if pixels run down columns, else a row's.
        band = np.nan_to_num(spectra[cubes[0]][:, spectra[cubes[0]].shape[1] // 2].astype(float))
        down, across = (np.abs(band[lag:] - band[:-lag]).mean() for lag in grid)
        by_columns = across >= down * _SMOOTHER if by_columns else down < across * _SMOOTHER
        order = "column by column" if by_columns else "row by row"
        notice(f"{path}: '{cubes[0]}' is read as {grid[0]} x {grid[1]} pixels, listed {order}.")
    restored = {name: entry for name, entry in entries.items() if name not in flat}
    for name, values in spectra.items():
        image = values.reshape(*grid, *values.shape[1:], order="F" if by_columns else "C")
        dimensions = ("rows", "cols", "bands")[: image.ndim]
        restored[name] = Entry(image, entries[name].attributes, dimensions)
    return restored
