"""Any local raster that GDAL opens, through rasterio. GDAL is kept off the network."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo.scenes import FileArray, Reader, Variable
from capsule_zoo.scenes.bands import parse_wavelengths
from capsule_zoo.scenes.io.band_files import stack_bands
from capsule_zoo.scenes.io.limits import file_head, require_plausible, require_room
from capsule_zoo_datasets.readers.envi import Header, find_header_beside

# GDAL would take a table of points for a grid. Pictures and ENVI files are read elsewhere.
_NOT_RASTERS = (".csv", ".tsv", ".json", ".geojson", ".shp", ".zip")
_OTHERS_DRIVERS = ("XYZ", "PNG", "JPEG", "GIF", "BIGGIF", "BMP", "ENVI")
_ALPHA_SAMPLE = 4096
# An alpha band is clear or opaque but for feathered edges; a measurement is seldom either.
_CLEAR_OR_OPAQUE = 0.75
_SERVICE = re.compile(rb"<(GDAL_WM|WCS_GDAL|GDALTileIndex|WM[ST]\w*Capabilities|TileMap)", re.I)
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


class GDALReader(Reader):
    """VRT, JPEG 2000, Erdas Imagine, and any other local raster that GDAL opens."""

    priority = -4

    def recognises(self, path: Path, head: bytes) -> bool:
        if b"<VRTDataset" in head or _SERVICE.search(head):
            return True
        if path.suffix.lower() not in _NOT_RASTERS:
            with suppress(OSError), open_raster(path.absolute()) as image:
                return image.driver not in _OTHERS_DRIVERS
        return False

    def read(self, path: Path) -> dict[str, Variable]:
        require_local(path, set())
        with open_raster(path.absolute()) as image:
            parts = {name.rpartition(":")[2]: name for name in image.subdatasets}
            names = {"image": path.absolute()} if image.count else parts
        return {key: describe_image(path, name) for key, name in names.items()}


class GDALArray(FileArray):
    """Some bands of a raster, as (bands, rows, cols). What a mask band hides reads as no-data."""

    def __init__(self, path: Path, image: Any, bands: Sequence[int]) -> None:
        super().__init__(path, (len(bands), *image.shape), image.dtypes[bands[0] - 1])
        self.name, self.bands = image.name, list(bands)
        height, width = image.block_shapes[0]
        depth = image.count if image.profile.get("interleave") == "pixel" else 1
        require_room(path, height * width * depth * self.dtype.itemsize)
        # Other formats may keep their values in other files, and a label map may be nearly empty.
        if image.driver == "GTiff" and len(bands) > 1:
            require_plausible(path, self.nbytes)
        self.has_mask = {flag.name for flag in image.mask_flag_enums[0]} == {"per_dataset"}
        self.nodata = image.nodatavals[bands[0] - 1]
        if self.has_mask and self.nodata is None:
            self.nodata = np.nan if self.dtype.kind == "f" else 0.0

    def read(self, window: tuple[slice, ...]) -> NDArray[Any]:
        bands, rows, cols = window
        area = (rows.start, rows.stop), (cols.start, cols.stop)
        with open_raster(self.name if self.name != str(self.path) else self.path) as image:
            values = np.asarray(image.read(self.bands[bands], window=area))
            if self.has_mask:
                values[:, image.read_masks(1, window=area) == 0] = self.nodata
        return values


def describe_image(path: Path, name: Path | str) -> Variable:
    """Return the bands of a raster or a subdataset, left on disk, with what is said of them."""
    with open_raster(name) as image:
        return _describe(path, image)


def _describe(path: Path, image: Any) -> Variable:
    if "complex" in image.dtypes[0]:
        raise InputError(f"{path}: its values are complex. Export their magnitude.")
    whole = GDALArray(path, image, image.indexes)
    cube = Variable(whole, "bands,rows,cols", nodata=whole.nodata)
    is_stack = image.driver == "VRT" and len(image.files) > image.count > 1
    if is_stack or len(set(zip(image.dtypes, map(str, image.nodatavals), strict=True))) > 1:
        arrays = [GDALArray(path, image, [band]) for band in image.indexes]
        cube = stack_bands(path, [Variable(array, nodata=array.nodata) for array in arrays])
    tags = [_lower(image.tags(band) | image.tags(band, ns="IMAGERY")) for band in image.indexes]
    wavelengths = _find_wavelengths(image, tags)
    good = np.array([parse_number(band.get("bbl", "1")) != 0 for band in tags])
    if header_path := find_header_beside(path):
        header = Header(header_path)
        if header.word("bands") == str(image.count):
            wavelengths = header.find_wavelengths() if wavelengths is None else wavelengths
            good &= header.per_band("bbl") != 0 if "bbl" in header.values else True
    if has_alpha := _has_alpha(image):
        notice(f"{path}: band {image.count} is an alpha band: the pixels it hides have no data.")
        good[-1] = False
    scales, offsets = np.array(image.scales), np.array(image.offsets)
    return replace(
        cube,
        wavelengths=wavelengths,
        good_bands=None if good.all() else good,
        has_alpha=has_alpha,
        scale=float(scales[0]) if np.ptp(scales) == 0 else scales,
        offset=float(offsets[0]) if np.ptp(offsets) == 0 else offsets,
        class_names=_find_class_names(path, image),
        class_colours=_read_colour_table(image),
        **find_grid(path, image),
    )


def find_grid(path: Path, image: Any) -> dict[str, Any]:
    """Return the CRS and the transform, which may come from control points that lie on a grid."""
    from rasterio.transform import from_gcps, xy

    transform, crs = image.transform, image.crs
    points = image.gcps[0]
    if transform.is_identity and len(points) > 2 and not (fit := from_gcps(points)).is_degenerate:
        placed = xy(fit, [p.row for p in points], [p.col for p in points], offset="ul")
        miss = np.abs(np.transpose(placed) - [(p.x, p.y) for p in points]).max()
        if miss <= abs(fit.determinant) ** 0.5 / 2:
            transform, crs = fit, image.gcps[1]
    if not transform.is_identity:
        return {"crs": crs.to_wkt() if crs else None, "transform": transform.to_gdal()}
    if points or image.rpcs:
        notice(f"{path}: its control points or RPCs form no grid. For a placed map, warp it first.")
    return {}


def _lower(tags: dict[str, str]) -> dict[str, str]:
    return {key.lower(): value for key, value in tags.items()}


def _has_alpha(image: Any) -> bool:
    """Writers mark extra samples as alpha without meaning it, as GDAL does a fourth 8-bit band."""
    marked = [colour.name == "alpha" for colour in image.colorinterp]
    if image.count < 2 or not marked[-1] or any(marked[:-1]):
        return False
    row, left = image.height // 2, max(0, image.width - _ALPHA_SAMPLE) // 2
    line = image.read(image.count, window=((row, row + 1), (left, image.width - left)))
    return bool(((line == 0) | (line == line.max())).mean() >= _CLEAR_OR_OPAQUE)


def _find_class_names(path: Path, image: Any) -> dict[int, str]:
    """rasterio does not give GDAL's category names, which are in a VRT or an .aux.xml."""
    names = {}
    described = path if image.driver == "VRT" else Path(f"{path}.aux.xml")
    if image.count == 1 and described.is_file() and described.stat().st_size:
        categories = _parse_xml(described).iterfind("*/CategoryNames/Category")
        names = {value: (category.text or "").strip() for value, category in enumerate(categories)}
    for key, name in _lower(image.tags() | image.tags(1)).items():
        if match := re.fullmatch(r"class_(\d{1,9})", key):
            names[int(match[1])] = name
    return {value: name for value, name in names.items() if name}


def _read_colour_table(image: Any) -> dict[int, tuple[int, int, int]]:
    with suppress(ValueError):  # It has none.
        return {value: colour[:3] for value, colour in image.colormap(1).items()}
    return {}


def _find_wavelengths(image: Any, tags: list[dict[str, str]]) -> NDArray[np.float64] | None:
    """Try each place where programs put them."""
    general = _lower(image.tags())
    units = tags[0].get("wavelength_units") or general.get("wavelength_units", "")
    listed = general.get("wavelength") or general.get("wavelengths", "")
    described = []
    with suppress(UnicodeDecodeError):  # rasterio reads them only as UTF-8.
        described = [text or "" for text in image.descriptions]
    for texts, unit in (
        ([band.get("wavelength", "") for band in tags], units),
        ([band.get("central_wavelength_um", "") for band in tags], "um"),
        (re.findall(r"[^\s,;{}\[\]()]+", listed), units),
        (described, units),
    ):
        if len(texts) == image.count and (found := parse_wavelengths(texts, unit)) is not None:
            return found
    return None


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
    if _SERVICE.search(head):
        raise _refuse_remote(path, "a web service or a tile index")
    sides = [Path(f"{path}{suffix}") for suffix in (".aux.xml", ".ovr", ".msk", ".OVR", ".MSK")]
    for side in sides:
        if side.is_file() and side.stat().st_size:
            require_local(side, seen)
    if b"<VRTDataset" not in head and not path.name.endswith(".aux.xml"):
        if b"\0" not in head and (remote := re.search(rb"/vsi\w+/\S+", head)):
            raise _refuse_remote(path, remote[0].decode(errors="replace"))
        return
    for holder in _parse_xml(path).iter():
        for source in _find_sources(path, holder):
            require_local(source, seen)
            if holder.get("subClass") != "VRTRawRasterBand":
                with open_raster(source):  # The VRT itself would try it with every driver.
                    pass


def _parse_xml(path: Path) -> ElementTree.Element:
    """Parse a VRT or an .aux.xml, whose descriptions may be in any encoding."""
    return ElementTree.fromstring(path.read_text("utf-8-sig", "replace").strip())


def _find_sources(path: Path, holder: ElementTree.Element) -> Iterator[Path]:
    """GDAL takes a setting from an attribute or from an element, in any letter case."""
    settings = [(key, value, dict[str, str]()) for key, value in holder.items()]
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
