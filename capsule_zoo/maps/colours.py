"""Colours for classes that stay distinct when there are many."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Colour = tuple[int, int, int]

BLUE, ORANGE = "#286ebe", "#d9690c"
WHITE = (255, 255, 255)
_FIRST = ((40, 110, 190), (240, 130, 30), (60, 160, 70), (205, 45, 50), (245, 215, 70))
# Up to this id a class has a colour of its own, whichever other classes a map shows.
_FIXED_IDS = 24
_SRGB_TO_XYZ = ((0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9505))


def palette(class_ids: Iterable[int]) -> dict[int, Colour]:
    """Return red, green and blue for each id. Black and white are kept for no data."""
    ids = sorted({int(class_id) for class_id in class_ids})
    by_id = bool(ids) and ids[0] >= 1 and ids[-1] <= _FIXED_IDS
    colours = _spread_colours(max(_FIXED_IDS, len(ids)))
    return {i: colours[i - 1 if by_id else rank] for rank, i in enumerate(ids)}


def paint(ids: NDArray[Any], colours: Mapping[int, Colour]) -> NDArray[np.uint8]:
    """Turn (rows, cols) ids into (rows, cols, 3). An id without a colour is white."""
    present, places = np.unique(ids, return_inverse=True)
    table = np.array([colours.get(key, WHITE) for key in present.tolist()], np.uint8)
    return table[places.reshape(ids.shape)]


def hex_colour(colour: Iterable[int]) -> str:
    """Return a colour as CSS and matplotlib write it."""
    return "#{:02x}{:02x}{:02x}".format(*colour)


@functools.cache
def _spread_colours(count: int) -> list[Colour]:
    """Keep adding the colour that looks least like any so far."""
    candidates = np.mgrid[15:256:15, 15:256:15, 15:256:15].reshape(3, -1).T
    seen = _to_lab(candidates)
    lightness, chroma = seen[:, 0], np.hypot(seen[:, 1], seen[:, 2])
    calm = (lightness > 25) & (lightness < 92) & (chroma < 80)
    candidates, seen = candidates[calm], seen[calm]
    taken = _to_lab(np.array([*_FIRST, (0, 0, 0), WHITE]))
    gaps = np.linalg.norm(seen[:, None] - taken, axis=-1).min(axis=1)
    colours: list[Colour] = list(_FIRST)
    while len(colours) < count:
        best = gaps.argmax()
        colours.append(tuple(candidates[best].tolist()))
        gaps = np.minimum(gaps, np.linalg.norm(seen - seen[best], axis=-1))
    return colours


def _to_lab(colours: NDArray[Any]) -> NDArray[Any]:
    """Convert 8-bit sRGB to CIELAB, in which distance roughly follows what the eye sees."""
    unit = colours / 255
    linear = np.where(unit > 0.04045, ((unit + 0.055) / 1.055) ** 2.4, unit / 12.92)
    xyz = linear @ np.transpose(_SRGB_TO_XYZ) / np.sum(_SRGB_TO_XYZ, axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.column_stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])
