"""Files of single points: writing one for the user to fill in, and reading one point by point."""

import csv
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import WRITER, Output, atomic_path, write_text
from capsule_zoo.scenes.georeference import (
    LONGITUDE_LATITUDE,
    Points,
    apply_transform,
    parse_crs,
    reproject,
)
from capsule_zoo.scenes.io.limits import read_text, reading
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels import tables, vectors
from capsule_zoo.scenes.labels.columns import list_designs
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.scene import Scene

_TO_FILL = ("class", "note")
# Little-endian, type 1: a point in well-known binary.
_BINARY_POINT = np.dtype([("order", "u1"), ("type", "<u4"), ("xy", "<f8", 2)])


@dataclass(frozen=True)
class PointFile:
    """The records of a table or a layer of points, with every attribute as text.

    Attributes:
        key: The attribute that the user named as the class.
        decimal: The decimal mark, if the file shows it.
        locate: Returns each record's (column, row) on a scene's grid.
    """

    path: Path
    attributes: dict[str, list[str]]
    key: str | None
    decimal: str | None
    locate: Callable[[Scene], Points]


def open_points(path: Path, options: ReadOptions) -> PointFile | None:
    """Open a label file, unless it holds a raster, polygons or regions."""
    if open_labels(path).variables is not None:
        return None
    with reading(path):
        return (_open_layer if vectors.is_vector_file(path) else _open_table)(path, options)


def _open_layer(path: Path, options: ReadOptions) -> PointFile | None:
    layer = vectors.read_layer(path, options.labels_key or "")
    vertices = [list(vectors.list_vertices(shape)) for shape in layer.geometries]
    if any(len(part) != 1 for part in vertices):
        return None
    points, crs = np.concatenate(vertices), options.labels_crs or layer.crs

    def locate(scene: Scene) -> Points:
        return vectors.place_vertices(path, points, crs, scene)

    return PointFile(path, layer.attributes, layer.key, ".", locate)


def _open_table(path: Path, options: ReadOptions) -> PointFile | None:
    text = read_text(path)
    table = None if tables.is_envi_regions(text) else tables.parse_table(path, text)
    if table is None or not table.header:
        return None
    attributes, decimal = tables.list_attributes(table)
    if any(list_designs(attributes)) and "row" in table.header:
        options = replace(options, index_base=0)

    def locate(scene: Scene) -> Points:
        return tables.locate_points(table, scene, options)

    return PointFile(path, attributes, options.labels_key, decimal, locate)


def find_own_options(path: Path, options: ReadOptions) -> ReadOptions | None:
    """Return how to read a file of ``write_points``, whatever other files need; else None."""
    with suppress(InputError):
        points = open_points(path, ReadOptions())
        if points and any(list_designs(points.attributes)):
            key = options.labels_key if options.labels_key in points.attributes else None
            base = 0 if "row" in points.attributes else None
            return replace(options, labels_key=key, index_base=base, labels_crs=None)
    return None


def list_point_outputs(path: Path) -> list[Output]:
    """Return the file that ``write_points`` would write. One that holds any work is refused."""
    if path.suffix.lower() not in (".gpkg", ".csv"):
        raise InputError(f"{path}: points are written as .gpkg or .csv. Give such a name.")
    if path.is_file() and path.stat().st_size and not _is_untouched(path):
        raise InputError(
            f"{path}: exists, and has been filled in, is open in a GIS or is no sample, so not "
            "even --force replaces it. Choose another --out."
        )
    return [Output(path, _is_untouched)]


def _is_untouched(path: Path) -> bool:
    """Whether a file is as ``write_points`` left it, with nothing typed and no column added."""
    with suppress(InputError, KeyError, IndexError):
        points = None if Path(f"{path}-wal").exists() else open_points(path, ReadOptions())
        cells = points.attributes if points else {}
        is_blank = not any(cell for title in _TO_FILL for cell in cells[title])
        has_own_columns = list(cells)[:3] == ["point", *_TO_FILL] and list(cells)[-1] == "design"
        return is_blank and has_own_columns and all(list_designs(cells))
    return False


def write_points(
    path: Path, scene: Scene, pixels: NDArray[Any], design: str, facts: Mapping[str, ArrayLike]
) -> None:
    """Write the centres of (n, 2) pixels row, column, with a blank class and note to fill in.

    Args:
        scene: Gives the georeference.
        design: How the pixels were chosen.
        facts: Further columns, each with one value or one for every point.
    """
    centres = pixels[:, ::-1] + 0.5
    # A GIS shows a raster with no georeference below the x axis.
    places = apply_transform(scene.transform, centres) if scene.transform else centres * (1, -1)
    crs = parse_crs(scene.crs, scene.source) if scene.crs and scene.transform else None
    given: dict[str, ArrayLike] = {"point": np.arange(1, len(pixels) + 1)}
    given |= dict.fromkeys(_TO_FILL, "")
    if scene.transform is None:
        given |= {"row": pixels[:, 0], "col": pixels[:, 1]}
    elif crs is None or not crs.is_geographic:
        given |= {"easting": places[:, 0].round(6), "northing": places[:, 1].round(6)}
    if crs is not None:
        degrees = reproject(places, crs, LONGITUDE_LATITUDE).round(9)
        if np.isfinite(degrees).all():
            given |= {"longitude": degrees[:, 0], "latitude": degrees[:, 1]}
    given |= {**facts, "design": f"{WRITER} {design}"}
    columns = {title: np.broadcast_to(values, len(pixels)) for title, values in given.items()}
    if path.suffix.lower() == ".csv":
        _write_table(path, columns)
    else:
        _write_layer(path, columns, places, crs.to_wkt() if crs else None)


def _write_table(path: Path, columns: Mapping[str, NDArray[Any]]) -> None:
    text = io.StringIO()
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    csv.writer(text).writerows([columns, *rows])
    # With the mark, Excel reads the file as UTF-8 and saves it so.
    write_text(path, "\ufeff" + text.getvalue())


def _write_layer(
    path: Path, columns: Mapping[str, NDArray[Any]], places: Points, crs: str | None
) -> None:
    import pyogrio

    records = np.array([(1, 1, place) for place in places], _BINARY_POINT)
    shapes = np.array([record.tobytes() for record in records], object)
    # Text of a fixed length would limit what can be typed into its field.
    values = [v.astype(object if v.dtype.kind == "U" else v.dtype) for v in columns.values()]
    layout = {"driver": "GPKG", "layer": "sample", "geometry_type": "Point", "crs": crs}
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # Older programs warn of any later version.
        pyogrio.raw.write(file, shapes, values, list(columns), VERSION="1.2", **layout)
    with atomic_path(path) as temporary:
        temporary.write_bytes(file.getvalue())
