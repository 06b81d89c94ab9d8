"""The ground that one pixel covers."""

import re

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.georeference import apply_transform, could_be_degrees, parse_crs, reproject
from capsule_zoo.scenes.scene import Scene

_EARTH_CENTRED_METRES = "EPSG:4978"
# A projection that is this near true scale keeps its round figure, as a GIS would report it.
_TRUE_SCALE = 0.01
_MAX_SPREAD = 0.05


def pixel_area(scene: Scene) -> float | None:
    """Return a pixel's area on the ground in square metres.

    It is None where the scene's units are unknown, or its pixels differ in area by over 5%.
    """
    _, x_col, x_row, _, y_col, y_row = scene.transform or (0,) * 6
    nominal = float(abs(x_col * y_row - x_row * y_col))
    if scene.transform is None or not 0 < nominal < np.inf:
        return None
    if scene.crs is None:
        info = scene.envi_georeference.get("map info", "").lower()
        units = re.search(r"units\s*=\s*(\w+)", info)
        in_metres = units[1] == "meters" if units else info.lstrip().startswith("utm")
        return nominal if in_metres else None
    try:
        crs = parse_crs(scene.crs, scene.source)
    except InputError:
        return None
    rows, cols, _ = scene.shape
    pixels = np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)]) * (cols - 1, rows - 1)
    midpoints = np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)])[:, None] + pixels
    points = apply_transform(scene.transform, midpoints.reshape(-1, 2))
    if crs.is_geographic and not could_be_degrees(points):
        return None
    in_space = reproject(np.pad(points, ((0, 0), (0, 1))), crs, _EARTH_CENTRED_METRES)
    if not np.isfinite(in_space).all():
        return None
    left, right, top, bottom = np.split(in_space, 4)
    areas = np.linalg.norm(np.cross(right - left, bottom - top), axis=1)
    if crs.is_projected:
        nominal *= crs.linear_units_factor[1] ** 2
        if np.allclose(areas, nominal, rtol=_TRUE_SCALE, atol=0):
            return nominal
    return float(areas[0]) if np.ptp(areas) < _MAX_SPREAD * areas[0] else None
