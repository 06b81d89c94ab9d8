"""Labels from polygons and points on a map, in any local file that GDAL opens."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.georeference import LONGITUDE_LATITUDE, Points, could_be_degrees, to_pixels
from capsule_zoo.scenes.io.limits import file_head, list_first, read_text
from capsule_zoo.scenes.io.reader import ReadOptions, explain_unknown_format
from capsule_zoo.scenes.labels.classes import LabelMap, drop_disputed
from capsule_zoo.scenes.labels.columns import list_designs, read_classes
from capsule_zoo.scenes.scene import Scene

_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*[{<\x1e]")
_POINTER = (
    rb'(?i)OGR(VRT|WFS)Data|WFS_Capabilities|gdal_streamed_alg|"crs"\s*:\s*\{[^}]*"(href|url)"'
)
# No schema is fetched, and any other request fails before it leaves the machine.
_OFFLINE = {
    "GML_DOWNLOAD_SCHEMA": "NO",
    "GML_DOWNLOAD_WFS_SCHEMA": "NO",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://",
}


class Layer(NamedTuple):
    """Shapes as GeoJSON, their attributes as text, the one named by the user, and their system."""

    geometries: list[Any]
    attributes: dict[str, list[str]]
    key: str | None
    crs: str | None


def is_vector_file(path: Path) -> bool:
    """Say whether a file that holds no raster is for GDAL to read, and not a table."""
    if path.is_dir() or path.suffix.lower() in (".mif", ".dxf", ".gmt"):
        return True
    head = file_head(path)
    is_binary = b"\x00" in head and path.suffix.lower() not in (".csv", ".tsv", ".txt")
    return is_binary or head.startswith(b"!table") or bool(_MARKUP.match(head))


def read_vectors(path: Path, scene: Scene, options: ReadOptions) -> LabelMap:
    """Label each pixel whose centre is inside a polygon, or that lies under a point."""
    from rasterio.features import rasterize

    geometries, attributes, key, crs = read_layer(path, options.labels_key or "")
    classes = read_classes(path, attributes, key, scene.class_names)
    labelled = np.flatnonzero(classes.ids)[np.argsort(classes.ids[classes.ids > 0])].tolist()
    vertices = {index: list(list_vertices(geometries[index])) for index in labelled}
    points = np.array([vertex for part in vertices.values() for vertex in part]).reshape(-1, 2)
    pixels = iter(place_vertices(path, points, options.labels_crs or crs, scene).tolist())
    shapes = []
    for index, part in vertices.items():
        # A centre on a shared edge goes to one side, so that neighbours never dispute it.
        nudge = 1e-7 if part and "Point" not in geometries[index]["type"] else 0
        for vertex in part:
            vertex[:] = [at - nudge for at in next(pixels)]
        # GDAL counts pixels in 32 bits, and a vertex with no place in the scene's system is NaN.
        if part and np.abs(part).max() < 2**30:
            shapes.append((geometries[index], index + 1))
    # The last shape wins, so the two orders give each pixel its highest and its lowest class.
    highest = rasterize(shapes, scene.shape[:2], dtype="int32")
    lowest = rasterize(shapes[::-1], scene.shape[:2], dtype="int32")
    if missed := np.setdiff1d(np.add(labelled, 1), np.union1d(highest, lowest)).tolist():
        share = f"{len(missed)} of its {len(geometries)} features"
        notice(f"{path}: {share} label no pixel: number {list_first(missed)}.")
    ids = np.insert(classes.ids, 0, 0)
    return drop_disputed(path, classes, ids[lowest], ids[highest])


def list_vertices(node: Any) -> Iterator[list[float]]:
    """Yield the very lists that hold a GeoJSON geometry's coordinates."""
    if isinstance(node, dict):
        node = node.get("coordinates") or node.get("geometries")
    if node and isinstance(node[0], float | int):
        yield node
    else:
        for part in node or ():
            yield from list_vertices(part)


def place_vertices(path: Path, points: Points, crs: str | None, scene: Scene) -> Points:
    """Return a layer's coordinates as (column, row) on the scene."""
    is_degrees = could_be_degrees(points)
    if crs is None and is_degrees and (scene.crs or not scene.transform):
        crs = LONGITUDE_LATITUDE
    # GDAL also reports this system for a GeoJSON file whose own it does not know.
    if crs == LONGITUDE_LATITUDE and not (is_degrees and scene.transform):
        raise InputError(
            f"{path}: its shapes have no place on {scene.source} as longitude and latitude, and it "
            "names no other known coordinate system. Name it, as in --labels-crs EPSG:32616, or "
            "pass --labels-crs scene for the scene's own, or for its pixels if it is on no map."
        )
    if scene.transform is not None or (crs or "scene").lower() != "scene":
        return to_pixels(points, crs, scene, path)
    # A GIS shows a raster with no georeference below the x axis.
    return points * (1, -1) if points[:, 1].sum() < 0 else points


def read_layer(path: Path, key: str) -> Layer:
    """Return the only layer, or the one that ``key`` names as LAYER/PROPERTY."""
    with _offline(), warnings.catch_warnings(action="ignore"):
        return _read_layer(path, key)


def _read_layer(path: Path, key: str) -> Layer:
    import pyogrio

    source = _find_source(path)
    try:
        layers = [name for name, kind in pyogrio.list_layers(source) if kind is not None]
    except pyogrio.errors.DataSourceError as error:
        if "not recognized" in str(error) and path.is_file():
            raise InputError(explain_unknown_format(path)) from error
        raise
    names = [name for name in layers if key.startswith(f"{name}/")] or layers
    if len(names) != 1:
        raise InputError(
            f"{path}: its layers of shapes are: {list_first(layers) or 'none'}. Name one, and "
            "its class property, as in --labels-key LAYER/PROPERTY."
        )
    # A layer that is read from bytes has another name each time.
    layer = names[0] if len(layers) > 1 or not isinstance(source, bytes) else 0
    info = pyogrio.read_info(source, layer=layer)
    meta, _, shapes, values = pyogrio.raw.read(source, layer=layer, force_2d=True)
    text = io.BytesIO()  # rasterio takes shapes as GeoJSON, and pyogrio gives them as binary.
    pyogrio.raw.write(text, shapes, [], [], driver="GeoJSON", geometry_type="Unknown")
    if not len(shapes) or b"LineString" in text.getvalue():
        fault = "a LineString, which covers no area" if len(shapes) else "no features"
        raise InputError(f"{path}: it holds {fault}. Export points or polygons, or buffer lines.")
    attributes = {}
    for title, column in zip(meta["fields"], values, strict=True):
        cells = ["" if value is None else str(value) for value in column]
        if info["encoding"] == "ISO-8859-1":  # pyogrio's guess, where a shapefile declares none.
            cells = [cell.encode("latin-1").decode("utf-8", "surrogateescape") for cell in cells]
        attributes[title] = cells
    key = key.removeprefix(f"{names[0]}/")
    is_default = info["driver"].startswith("GeoJSON") and not re.search(rb'"crs"\s*:\s*\{', source)
    geometries = [feature["geometry"] for feature in json.loads(text.getvalue())["features"]]
    crs = None if is_default else meta["crs"]
    if meta["crs"] is None and any(list_designs(attributes)):
        crs = "scene"  # A sample of a map with no system, whose small numbers are no degrees.
    return Layer(geometries, attributes, key or None, crs)


def _find_source(path: Path) -> Any:
    """Return what GDAL is to open. Markup goes as bytes, so that nothing is written beside it."""
    source: Any = path.absolute()
    content = b"" if path.is_dir() else file_head(path)
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if re.fullmatch(r"(?i)(?!__MACOSX).*\.shp", n)]
            if len(names) != 1:
                raise InputError(f"{path}: it does not hold one shapefile. Unpack it first.")
            source, content = f"/vsizip/{source}/{names[0]}", archive.open(names[0]).read(4096)
    elif _MARKUP.match(content) or path.suffix.lower().endswith("json"):
        source = content = read_text(path).encode()
    if re.search(_POINTER, content):
        raise InputError(
            f"{path}: it points at a URL or at another file, which is not followed. Pass a local "
            "file that holds the shapes and names their coordinate system."
        )
    return source


@contextmanager
def _offline() -> Iterator[None]:
    import pyogrio

    before = {name: pyogrio.get_gdal_config_option(name) for name in _OFFLINE}
    pyogrio.set_gdal_config_options(_OFFLINE)
    try:
        yield
    finally:
        pyogrio.set_gdal_config_options(before)
