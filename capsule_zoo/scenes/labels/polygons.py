"""Labels from polygons and points on a map."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.georeference import LONGITUDE_LATITUDE, Points, could_be_degrees, to_pixels
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.labels.classes import LabelMap, settle_claims
from capsule_zoo.scenes.labels.columns import read_classes
from capsule_zoo.scenes.labels.vectors import read_layer
from capsule_zoo.scenes.scene import Scene

# In pixels. It gives a centre on a shared edge to one side, so that neighbours never dispute it.
_NUDGE = 1e-7


def read_vectors(path: Path, scene: Scene, options: ReadOptions) -> LabelMap:
    """Label each pixel whose centre is inside a polygon, or that lies under a point."""
    from rasterio.features import rasterize

    layer = read_layer(path, options.labels_key or "")
    key = (options.labels_key or "").removeprefix(f"{layer.name}/")
    classes = read_classes(path, layer.attributes, key or None, scene.class_names)
    labelled = np.flatnonzero(classes.ids)
    shapes = [
        (part, int(index) + 1)
        for index in labelled[np.argsort(classes.ids[labelled])]
        for part in _list_parts(path, layer.geometries[index], index + 1)
    ]
    vertices = [
        (v, part["type"]) for part, _ in shapes for v in _list_vertices(part["coordinates"])
    ]
    if not vertices:
        raise InputError(f"{path}: no feature has both a shape and a class. Export it again.")
    points = np.array([vertex for vertex, _ in vertices], np.float64)
    pixels = _place_vertices(path, points, options.labels_crs or layer.crs, scene)
    for (vertex, kind), pixel in zip(vertices, pixels.tolist(), strict=True):
        vertex[:] = pixel if kind.endswith("Point") else [at - _NUDGE for at in pixel]
    shapes = [shape for shape in shapes if _is_near(shape[0])]
    # The last shape wins, so the two orders give each pixel its highest and its lowest class.
    highest = rasterize(shapes, scene.shape[:2], dtype="int32")
    lowest = rasterize(shapes[::-1], scene.shape[:2], dtype="int32")
    missed = np.setdiff1d(labelled + 1, np.union1d(highest, lowest))
    if len(missed):
        notice(
            f"{path}: {len(missed)} of its {len(classes.ids)} features label no pixel: "
            f"number {', '.join(map(str, missed[:10]))}{', ...' * (len(missed) > 10)}."
        )
    ids = np.insert(classes.ids, 0, 0)
    return settle_claims(path, classes, ids[lowest], ids[highest])


def _list_parts(path: Path, geometry: Any, number: int) -> Iterator[Any]:
    if geometry is None:
        return
    if geometry["type"] == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _list_parts(path, part, number)
    elif geometry["type"].endswith(("Point", "Polygon")):
        yield geometry
    else:
        raise InputError(
            f"{path}: feature {number} is a {geometry['type']}, not a point or a polygon. Remove "
            "it, or buffer it."
        )


def _list_vertices(coordinates: Any) -> Iterator[list[float]]:
    if coordinates and not isinstance(coordinates[0], list):
        yield coordinates
    else:
        for part in coordinates:
            yield from _list_vertices(part)


def _is_near(geometry: Any) -> bool:
    """GDAL counts pixels in 32 bits, and a vertex with no place in the scene's system is NaN."""
    vertices = list(_list_vertices(geometry["coordinates"]))
    return bool(vertices) and bool((np.abs(vertices) < 2**30).all())


def _place_vertices(path: Path, points: Points, crs: str | None, scene: Scene) -> Points:
    if crs is None and scene.crs and could_be_degrees(points):
        crs = LONGITUDE_LATITUDE
    # GDAL also reports this system for a GeoJSON file whose own it does not know.
    if crs == LONGITUDE_LATITUDE and not could_be_degrees(points):
        raise InputError(
            f"{path}: its coordinates are no longitudes and latitudes, and it names no other "
            "known coordinate system. Name it, as in --labels-crs EPSG:32616."
        )
    if scene.transform is not None or (crs or "scene").lower() != "scene":
        return to_pixels(points, crs, scene, path)
    if crs is None and could_be_degrees(points):
        raise InputError(
            f"{path}: {scene.source} is not on a map grid, so longitude and latitude have no "
            "place on it. If the shapes were drawn in its pixels, pass --labels-crs scene."
        )
    # A GIS shows a raster with no georeference below the x axis.
    return points * (1, -1) if points[:, 1].mean() < 0 else points
