"""Colours for classes: the user's, the customary ones, or else ones that stay distinct."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from capsule_zoo.scenes.scene import Colour

BLUE, ORANGE = "#286ebe", "#d9690c"
WHITE = (255, 255, 255)
_FIRST = ((40, 110, 190), (240, 130, 30), (60, 160, 70), (205, 45, 50), (245, 215, 70))
# Up to this id a class has a colour of its own, whichever other classes a map shows.
_FIXED_IDS = 24
# Colours this far apart in CIELAB are easily told apart.
_DISTINCT = 22
_SHADES = 200
# By the words of a name; the first that fits counts.
_CUSTOMARY = {
    "unknown": (60, 60, 60),
    "shadows?": (45, 45, 70),
    "clouds?": (225, 225, 230),
    "snow|ice|glaciers?": (200, 230, 245),
    "wetlands?|marsh(es)?|swamps?|bogs?|mangroves?|reeds?": (70, 170, 160),
    "(sea|fresh)?water(s|body|bodies)?|lakes?|rivers?|ponds?|sea|ocean|wasser|eau|agua|水体?": (
        (50, 110, 200)
    ),
    "roads?|streets?|highways?|asphalt|pavement": (120, 120, 120),
    "urban|built(up)?|buildings?|developed|residential|settlements?|impervious": (205, 50, 50),
    "forests?|woods?|woodlands?|trees?|conifer(s|ous)?|deciduous|wald|forêt|bosque|森林|林地": (
        (30, 110, 50)
    ),
    "shrubs?|shrublands?|scrub|heath(land)?|bush(es)?": (160, 150, 60),
    "grass(es|lands?)?|meadows?|pastures?|herbaceous|lawns?|vegetation": (150, 205, 100),
    "sand|beach|dunes?|desert|sediments?": (230, 210, 160),
    "bare(land|soil)?|barren|soils?|rocks?": (165, 120, 85),
    "crops|croplands?|agricultur(e|al)|arable|farmland|cultivated|crop$": (240, 200, 70),
}
_NEGATED = r"\b(non?|not|other than)\b"
_SRGB_TO_XYZ = ((0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9505))


def palette(
    class_ids: Iterable[int], names: Mapping[int, str] = {}, given: Mapping[int, Colour] = {}
) -> dict[int, Colour]:
    """Return red, green and blue for each id. Black and white are kept for no data.

    A class has its ``given`` colour, or else a shade of the one that its name suggests, or else
    one that is unlike all of those.
    """
    ids = sorted({int(class_id) for class_id in class_ids})
    by_id = bool(ids) and ids[0] >= 1 and ids[-1] <= _FIXED_IDS
    spread = _spread_colours(max(_FIXED_IDS, len(ids)))
    usual = {i: spread[i - 1 if by_id else rank] for rank, i in enumerate(ids)}
    colours = {key: given[key] for key in ids if key in given}
    customary = {key: _find_customary(names.get(key, "")) for key in ids if key not in colours}
    if not colours and not any(customary.values()):
        return usual
    # Plain names go first, so that "water" has the blue and "turbid water" a shade of it.
    for key in sorted(customary, key=lambda key: (not customary[key], len(names.get(key, "")))):
        wanted = customary[key]
        options = _list_shades(wanted) if wanted else [usual[key], *spread]
        taken = _to_lab(np.array([*colours.values(), (0, 0, 0)]))
        gaps = cdist(_to_lab(np.array(options)), taken).min(axis=1)
        # The first that is distinct enough, or else the most distinct.
        colours[key] = options[gaps.clip(max=_DISTINCT).argmax()]
    return dict(sorted(colours.items()))


def _list_shades(colour: Colour) -> list[Colour]:
    """Return a colour and those like it, the nearest first. Lightness may differ most."""
    candidates, seen = _list_candidates()
    gaps = np.linalg.norm((seen - _to_lab(np.array([colour]))) * (0.4, 1, 1), axis=1)
    return [colour, *map(tuple, candidates[gaps.argsort()[:_SHADES]].tolist())]


def _find_customary(name: str) -> Colour | None:
    words = re.sub(r"[\W_]+", " ", name.casefold()).strip()
    for pattern, colour in _CUSTOMARY.items():
        if re.search(rf"\b({pattern})\b", words) and not re.search(_NEGATED, words):
            return colour
    return None


def paint(ids: NDArray[Any], colours: Mapping[int, Colour]) -> NDArray[np.uint8]:
    """Turn (rows, cols) ids into (rows, cols, 3). An id without a colour is white."""
    present, places = np.unique(ids, return_inverse=True)
    table = np.array([colours.get(key, WHITE) for key in present.tolist()], np.uint8)
    return table[places.reshape(ids.shape)]


def hex_colour(colour: Iterable[int]) -> str:
    """Return a colour as CSS and matplotlib write it."""
    return "#{:02x}{:02x}{:02x}".format(*colour)


@functools.cache
def _list_candidates() -> tuple[NDArray[Any], NDArray[Any]]:
    """Return calm colours, in sRGB and in CIELAB."""
    candidates = np.mgrid[15:256:15, 15:256:15, 15:256:15].reshape(3, -1).T
    seen = _to_lab(candidates)
    lightness, chroma = seen[:, 0], np.hypot(seen[:, 1], seen[:, 2])
    calm = (lightness > 25) & (lightness < 92) & (chroma < 80)
    return candidates[calm], seen[calm]


@functools.cache
def _spread_colours(count: int) -> list[Colour]:
    """Keep adding the colour that looks least like any so far."""
    candidates, seen = _list_candidates()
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
