"""Opening a file with GDAL, and keeping GDAL off the network."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.limits import file_head

SERVICE = re.compile(rb"<(GDAL_WM|WCS_GDAL|GDALTileIndex|WM[ST]\w*Capabilities|TileMap)", re.I)
# These drivers fetch, or open other files that cannot be listed beforehand.
_INDIRECT = re.compile(
    "WMS|WMTS|WCS|HTTP|OGCAPI|NGW|PLMOSAIC|EEDAI?|DAAS|STAC..|PostGISRaster|GTI|KMLSUPEROVERLAY"
    "|MRF|MAP|DERIVED"
)
_REMOTE = re.compile(r"(^|[\s\"':=])(/vsi\w+[/?\\]|[\w+]{2,}://)")
_SUBDATASET = re.compile(r'(?:NETCDF|HDF5):"?([^"]+?)"?:[\w/ ]+', re.I)
_SOURCE_KEYS = re.compile(r"source(filename|dataset)|overview_file|[xy]_dataset|dempath", re.I)
# GDAL's own cache would grow to a twentieth of the machine's memory.
_SETTINGS = {"GDAL_CACHEMAX": 64 << 20, "CPL_VSIL_CURL_ALLOWED_FILENAME": "none"}
# Seeking side files for each page of a TIFF would be slow.
_PAGE_SETTINGS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}


@contextmanager
def open_raster(name: Path | str) -> Iterator[Any]:
    """Open a file or a subdataset with the drivers that read local files."""
    import rasterio

    settings = _SETTINGS | (_PAGE_SETTINGS if str(name).startswith("GTIFF_DIR:") else {})
    with warnings.catch_warnings(action="ignore"), rasterio.Env(**settings) as env:
        drivers = [driver for driver in env.drivers() if not _INDIRECT.fullmatch(driver)]
        with rasterio.io.DatasetReader(name, driver=drivers) as image:
            yield image


def require_local(path: Path, seen: set[Path]) -> None:
    """Refuse a file that leads to anything but local rasters, before GDAL follows it."""
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    head = file_head(path)
    if SERVICE.search(head):
        raise _refuse_remote(path, "a web service or a tile index")
    sides = [Path(f"{path}{suffix}") for suffix in (".aux.xml", ".ovr", ".msk", ".OVR", ".MSK")]
    for side in sides:
        if side.is_file() and side.stat().st_size:
            require_local(side, seen)
    if b"<VRTDataset" not in head and not path.name.endswith(".aux.xml"):
        if b"\0" not in head and (remote := re.search(rb"/vsi\w+/\S+", head)):
            raise _refuse_remote(path, remote[0].decode(errors="replace"))
        return
    for holder in parse_xml(path).iter():
        for source in _find_sources(path, holder):
            require_local(source, seen)
            if holder.get("subClass") != "VRTRawRasterBand":
                with open_raster(source):  # The VRT itself would try it with every driver.
                    pass


def parse_xml(path: Path) -> ElementTree.Element:
    """Parse a VRT or an .aux.xml, whose descriptions may be in any encoding."""
    return ElementTree.fromstring(path.read_text("utf-8-sig", "replace").strip())


def _find_sources(path: Path, holder: ElementTree.Element) -> Iterator[Path]:
    """GDAL takes a setting from an attribute or from an element, in any letter case."""
    settings: list[tuple[str, str, dict[str, str]]] = [
        (key, value, {}) for key, value in holder.items()
    ]
    settings += [(item.get("key", item.tag), item.text or "", item.attrib) for item in holder]
    for key, text, attributes in settings:
        is_source = _SOURCE_KEYS.fullmatch(key.rpartition("}")[2])
        name = match[1] if (match := _SUBDATASET.fullmatch(text.strip())) else text.strip()
        is_option = holder.tag in ("OpenOptions", "Step")
        if (is_source or is_option) and _REMOTE.search(name):
            raise _refuse_remote(path, name)
        if is_source:
            is_relative = any(
                k.lower() == "relativetovrt" and v != "0" for k, v in attributes.items()
            )
            source = path.parent / name if is_relative else Path(name).absolute()
            if not source.is_file():
                raise InputError(f"{path}: it needs {source}, which is no local file. Restore it.")
            yield source


def _refuse_remote(path: Path, target: str) -> InputError:
    return InputError(
        f"{path}: it points at {target[:200]}, and only plain local files are read, never a URL or "
        "the network. Download or unpack the data, and point at that copy."
    )
