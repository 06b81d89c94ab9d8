"""Reading points and polygons with their attributes, from any local file that GDAL opens."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.text import read_text
from capsule_zoo.scenes.io.variables import file_head, unknown_format

_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*[{<\x1e]")
_POINTER = re.compile(
    rb'OGRVRTDataSource|OGRWFSDataSource|WFS_Capabilities|gdal_streamed_alg|"crs"\s*:\s*\{'
    rb'[^}]*"(href|url)"',
    re.IGNORECASE,
)
# No schema is fetched, and any other request fails before it leaves the machine.
_OFFLINE = {
    "GML_DOWNLOAD_SCHEMA": "NO",
    "GML_DOWNLOAD_WFS_SCHEMA": "NO",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://",
}


@dataclass(frozen=True)
class Layer:
    """Each feature's GeoJSON geometry and its attributes as text, and the declared system."""

    name: str
    geometries: list[Any]
    attributes: dict[str, list[str]]
    crs: str | None


def is_vector_file(path: Path) -> bool:
    """Say whether a file that holds no raster is for GDAL to read, and not a table."""
    if path.is_dir() or path.suffix.lower() in (".mif", ".dxf", ".gmt"):
        return True
    head = file_head(path)
    is_binary = b"\x00" in head and path.suffix.lower() not in (".csv", ".tsv", ".txt")
    return is_binary or head.startswith(b"!table") or bool(_MARKUP.match(head))


def read_layer(path: Path, key: str) -> Layer:
    """Read the only layer, or the one named at the start of LAYER/PROPERTY."""
    import pyogrio

    source = _find_source(path)
    with _offline(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            listed = pyogrio.list_layers(source)
        except pyogrio.errors.DataSourceError as error:
            if "not recognized" in str(error) and path.is_file():
                raise unknown_format(path) from error
            raise
        layers = {name: index for index, (name, kind) in enumerate(listed) if kind is not None}
        names = [name for name in layers if key.startswith(f"{name}/")] or list(layers)
        if len(names) != 1:
            raise InputError(
                f"{path}: its layers of shapes are: {', '.join(layers) or 'none'}. Name one, and "
                "its class property, as in --labels-key LAYER/PROPERTY."
            )
        info = pyogrio.read_info(source, layer=layers[names[0]])
        meta, _, shapes, values = pyogrio.raw.read(source, layer=layers[names[0]], force_2d=True)
        if not len(shapes):
            raise InputError(f"{path}: it holds no features. Export the labelled layer again.")
        # rasterio takes shapes as GeoJSON, and pyogrio gives them as binary.
        text = io.BytesIO()
        pyogrio.raw.write(text, shapes, [], [], driver="GeoJSON", geometry_type="Unknown")
    geometries = [feature["geometry"] for feature in json.loads(text.getvalue())["features"]]
    attributes = {
        title: [_read_cell(value, info["encoding"]) for value in column]
        for title, column in zip(meta["fields"], values, strict=True)
    }
    is_default = info["driver"].startswith("GeoJSON") and not re.search(rb'"crs"\s*:\s*\{', source)
    return Layer(names[0], geometries, attributes, None if is_default else meta["crs"])


def _read_cell(value: object, encoding: str) -> str:
    """Undo pyogrio's guess at a shapefile that declares no encoding."""
    text = "" if value is None else str(value)
    if encoding == "ISO-8859-1":
        return text.encode(encoding).decode("utf-8", "surrogateescape")
    return text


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
    if _POINTER.search(content):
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
