"""Coordinate systems, and going between map coordinates and pixels."""

import functools
import itertools
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.scene import Scene, Transform

LONGITUDE_LATITUDE = "EPSG:4326"
_ADVICE = "Give the labels' EPSG code, as in --labels-crs EPSG:32616."
_EARTH_CENTRED_METRES = "EPSG:4978"
# A projection that is this near true scale keeps its round figure, as a GIS would report it.
_TRUE_SCALE = 0.01
_MAX_SPREAD = 0.05

Points = NDArray[np.float64]


def parse_crs(crs: str, source: object, advice: str = _ADVICE) -> Any:
    """Return rasterio's form of a WKT, a PROJ string or a code. ``source`` is its file."""
    import rasterio

    text = crs.strip()
    with suppress(ValueError), rasterio.Env():
        # Given any other text, from_user_input would open the file or address that it names.
        if re.fullmatch(r"\d+|\w+(:[\w.+]*)+|\+.*", text):
            return rasterio.CRS.from_user_input(f"EPSG:{text}" if text.isdigit() else text)
        return rasterio.CRS.from_wkt(text)
    raise InputError(f"{source}: '{crs_name(crs)}' is not a known coordinate system. {advice}")


def crs_from_epsg(code: int) -> str:
    """Return the WKT of an EPSG code, or ``EPSG:n`` for a code that GDAL does not know."""
    with suppress(InputError):
        return str(parse_crs(f"EPSG:{code}", "").to_wkt())
    return f"EPSG:{code}"


@functools.lru_cache  # GDAL searches its whole database for a system that names no code.
def epsg_code(crs: str) -> int | None:
    """Return the EPSG code of a coordinate system, if it has one."""
    with suppress(InputError):
        system = parse_crs(crs, "")
        return 4326 if system.to_string() == "OGC:CRS84" else system.to_epsg()
    return None


def crs_name(crs: str) -> str:
    """Return the name that a WKT gives itself."""
    match = re.match(r'\s*\w+\["([^"]+)"', crs)
    return match[1] if match else crs[:80]


def is_same_crs(first: str, second: str) -> bool:
    """Say whether two texts are known to describe one coordinate system."""
    with suppress(InputError):
        if first == second or parse_crs(first, "") == parse_crs(second, ""):
            return True
    return epsg_code(first) == epsg_code(second) == 4326


def apply_transform(transform: Transform, pixels: Points) -> Points:
    """Return the map coordinates of (n, 2) positions column, row."""
    x, x_col, x_row, y, y_col, y_row = transform
    return np.asarray(pixels @ np.array([[x_col, y_col], [x_row, y_row]]) + (x, y))


def to_pixels(points: Points, crs: str | None, scene: Scene, source: object) -> Points:
    """Return (n, 2) map coordinates x, y as column, row, with pixel (0, 0) spanning 0 to 1.

    ``crs`` is that of the points; None or "scene" means the scene's own.
    """
    x, x_col, x_row, y, y_col, y_row = scene.transform or (0,) * 6
    if not 0 < abs(x_col * y_row - x_row * y_col) < np.inf:
        raise InputError(
            f"{source}: it has map coordinates, but {scene.source} is not on a map grid. Give "
            "the labels as rows and columns, or use a georeferenced cube."
        )
    if crs is not None and crs.lower() != "scene":
        if scene.crs is None:
            raise InputError(
                f"{source}: its coordinates are in {crs_name(crs)}, but {scene.source} names no "
                "coordinate system. If the two use the same one, pass --labels-crs scene."
            )
        if not is_same_crs(crs, scene.crs):
            points = reproject(points, parse_crs(crs, source), parse_crs(scene.crs, source))
    inverse = np.linalg.inv([[x_col, x_row], [y_col, y_row]])
    with np.errstate(all="ignore"):
        # Rounded, so that a point given at a pixel's corner does not slip into its neighbour.
        return np.asarray(((points - (x, y)) @ inverse.T).round(6))


def reproject(points: Points, source: Any, target: Any) -> Points:
    """Return points x, y or x, y, z in the target system, or infinity if they have no place."""
    from rasterio import warp
    from rasterio._err import CPLE_BaseError

    try:
        return np.column_stack(warp.transform(source, target, *points.T))
    except CPLE_BaseError:
        return np.full_like(points, np.inf)


def project_pixels(pixels: NDArray[Any], grid: Scene, other: Scene) -> Points:
    """Return (n, 2) positions column, row on one map grid as those on another."""
    return to_pixels(apply_transform(grid.transform or (), pixels), grid.crs, other, grid.source)


def may_overlap(first: Scene, second: Scene) -> bool:
    """Say whether both are on a map, with outlines that are not plainly apart."""
    if not (first.crs and first.transform and second.crs and second.transform):
        return False
    lattice = np.mgrid[0:1:9j, 0:1:9j].reshape(2, -1).T * first.shape[1::-1]
    pixels = project_pixels(lattice, first, second)
    starts_before_end = pixels.min(axis=0) < np.add(second.shape[1::-1], 1)
    return bool(starts_before_end.all() and (pixels.max(axis=0) > -1).all())


def is_same_grid(first: Scene, second: Scene) -> bool:
    """Say whether the pixels of two maps coincide, whatever their extents and orientations."""
    corners = project_pixels(np.array([(0, 0), (1, 0), (0, 1)]), first, second)
    if not np.allclose(corners, corners.round(), rtol=0, atol=0.01):
        return False
    return bool(np.isfinite(corners).all() and np.abs(corners[1:] - corners[0]).sum().round() == 2)


def find_shared_ground(pixels: NDArray[Any], grid: Scene, other: Scene) -> NDArray[np.bool_]:
    """Mark the pixels of ``other`` that share ground with a grid's (n, 2) rows and columns."""

    def project(places: Points) -> Points:
        return project_pixels(places[:, ::-1], grid, other)[:, ::-1]

    marked, centres = np.zeros(other.shape[:2], bool), project(pixels + 0.5)
    sides = project(pixels[0] + 0.5 + np.eye(2)) - centres[0]
    reach = np.abs(sides).sum()
    if not np.isfinite(reach):
        return marked
    centres = centres[((centres > -reach) & (centres < np.add(marked.shape, reach))).all(axis=1)]
    # Each pixel is probed more finely than the other grid, but not on its very edges.
    steps = np.linspace(-0.49, 0.49, 2 * math.ceil(np.abs(sides).max()) + 1)
    for offset in itertools.product(steps, steps):
        met = np.floor(centres + offset @ sides).astype(np.intp)
        marked[tuple(met[((met >= 0) & (met < marked.shape)).all(axis=1)].T)] = True
    return marked


def could_be_degrees(points: Points) -> bool:
    """Say whether every x, y is a possible longitude and latitude."""
    return bool((np.abs(points) <= (360, 90)).all())


def pixel_area(scene: Scene) -> float | None:
    """Return a pixel's area on the ground in square metres.

    It is None where the scene's units are unknown, or its pixels differ in area by over 5%.
    """
    rows, cols, _ = scene.shape
    pixels = np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)]) * (cols - 1, rows - 1)
    areas = measure_pixels(scene, pixels)
    return float(areas[0]) if areas is not None and np.ptp(areas) < _MAX_SPREAD * areas[0] else None


def measure_pixels(scene: Scene, pixels: Points) -> NDArray[np.float64] | None:
    """Return the square metres of ground in the pixels at (n, 2) column, row, if that is known."""
    _, x_col, x_row, _, y_col, y_row = scene.transform or (0,) * 6
    nominal = float(abs(x_col * y_row - x_row * y_col))
    if scene.transform is None or not 0 < nominal < np.inf:
        return None
    if scene.crs is None:
        info = scene.envi_georeference.get("map info", "").lower()
        units = re.search(r"units\s*=\s*(\w+)", info)
        in_metres = units[1] == "meters" if units else info.lstrip().startswith("utm")
        return np.full(len(pixels), nominal) if in_metres else None
    try:
        crs = parse_crs(scene.crs, scene.source)
    except InputError:
        return None
    midpoints = np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)])[:, None] + pixels
    points = apply_transform(scene.transform, midpoints.reshape(-1, 2))
    if crs.is_geographic and not could_be_degrees(points.round(6)):
        return None
    in_space = reproject(np.pad(points, ((0, 0), (0, 1))), crs, _EARTH_CENTRED_METRES)
    if not np.isfinite(in_space).all():
        return None
    left, right, top, bottom = np.split(in_space, 4)
    areas = np.linalg.norm(np.cross(right - left, bottom - top), axis=1)
    if crs.is_projected:
        nominal *= crs.linear_units_factor[1] ** 2
        if np.allclose(areas, nominal, rtol=_TRUE_SCALE, atol=0):
            return np.full(len(pixels), nominal)
    return np.asarray(areas)
