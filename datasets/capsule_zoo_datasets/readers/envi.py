"""ENVI: a text header beside a raw binary."""

import gzip
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import could_be_thousands, parse_number
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.bands import parse_wavelengths, to_nanometres
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.io.arrays import RawArray
from capsule_zoo.scenes.io.axes import parse_axes
from capsule_zoo.scenes.io.limits import require_room
from capsule_zoo.scenes.labels.legend import collect_colours
from capsule_zoo.scenes.scene import Array

_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_LENGTH_KEYS = {"rows": "lines", "cols": "samples", "bands": "bands"}
_BINARY_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".hyspex", ".envi")
# Files that often share a raster's name and are not its binary.
_OTHER_SUFFIX = re.compile(
    r"(?i)\.(hdr|csv|tsv|txt|roi|xml|(geo)?json|gpkg|sh[px]|dbf|prj|cpg|png|jpe?g|bmp|gif|tiff?"
    r"|mat|h5|hdf5?|he5|nc|np[yz]|sta|enp|ovr|aux|log|md|pdf|zip|xlsx?|bak|jp2|vrt)$"
)
_MAX_PADDING = 512
_SIGNATURE = re.compile(rb"(?i)[\s\xef\xbb\xbf\xff\xfe]*(;[^\r\n]*\s+)*ENVI(\s*$|\s[^=]*=)")
# A value in braces may begin on the line after its key, span lines, and hold braces of its own.
_SETTING = re.compile(r"(?m)^([^;=\n]*)=(?:\s*\{((?:[^{}]|\{[^{}]*\})*+)\}|(.*))")
_LAYOUT_KEYS = ("samples", "lines", "bands", "data type", "interleave", "byte order")
# For each datum, the EPSG codes of its longitude and latitude and of its northern UTM zone 0.
_DATUMS = {
    "wgs(19)?84": (4326, 32600),
    "northamerica1983|nad83": (4269, 26900),
    "northamerica1927|nad27": (4267, 26700),
    "etrs(19)?89": (4258, 25800),
    "european1950": (4230, 23000),
}


class ENVIReader(Reader):
    """ENVI rasters of every interleave, real type and byte order, by header or by binary."""

    # A binary has no signature of its own, so any reader that finds one comes first.
    priority = -3

    def recognises(self, path: Path, head: bytes) -> bool:
        is_other = _OTHER_SUFFIX.search(path.name) or head.startswith(b"EHFA_HEADER")
        return _is_header(path) or not (is_other or find_header_beside(path) is None)

    def read(self, path: Path) -> dict[str, Variable]:
        header = Header(path if _is_header(path) else find_header_beside(path) or path)
        kind, values, bands = header.word("file type")[:40], header.values, header.integer("bands")
        if re.search("spectral library|meta file|tiff|hdf", kind):
            raise header.fault(f"its file type is '{kind}', not a raw image such as ENVI Standard")
        if kind and not kind.startswith("envi"):
            notice(f"{header.path}: its file type is '{kind}'; it is read as a raw image.")
        binary = _find_binary(path) if path == header.path else path
        interleave = header.word("interleave") or "bsq" * (bands == 1)
        data = _open_values(header, binary, interleave)
        divisor = header.number("reflectance scale factor") or 1.0
        if not 1e-30 < divisor < 1e30:
            raise header.fault(f"'reflectance scale factor' is {divisor}, not a positive number")
        gain = header.per_band("data gain values") if "data gain values" in values else 1.0
        offset = header.per_band("data offset values") if "data offset values" in values else 0.0
        place: dict[str, str] = {
            key: values[key] for key in ("map info", "coordinate system string") if key in values
        }
        transform, crs = None, None
        if "map info" in place:
            transform, crs = parse_map_info(header.path, place["map info"])
        lookup = re.findall(r"\d+[\s,]+\d+[\s,]+\d+", values.get("class lookup", ""))
        variable = Variable(
            data,
            interleave,
            class_names=_read_class_names(header, data) if bands == 1 else {},
            class_colours=collect_colours(enumerate(lookup)),
            wavelengths=header.find_wavelengths(),
            good_bands=header.per_band("bbl") != 0 if "bbl" in values else None,
            scale=gain / divisor,
            offset=offset / divisor,
            nodata=header.number("data ignore value"),
            crs=place.get("coordinate system string", crs),
            transform=transform,
            envi_georeference=place,
        )
        return {binary.name: variable}


def _is_header(path: Path) -> bool:
    """Say whether a file is an ENVI header."""
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(4096).replace(b"\0", b"")))


def _list_beside(path: Path) -> dict[str, Path]:
    """Return the files whose names begin like ``path``'s, by lower-case name. Its case wins."""
    alike = [p for p in path.parent.iterdir() if p.name.lower().startswith(path.stem.lower())]
    alike.sort(key=lambda other: other.name.startswith(path.stem))
    return {other.name.lower(): other for other in alike if other.is_file()}


def find_header_beside(path: Path) -> Path | None:
    """Return the ENVI header that is named after a file."""
    found = map(_list_beside(path).get, (f"{path.name}.hdr".lower(), f"{path.stem}.hdr".lower()))
    return next((header for header in found if header and _is_header(header)), None)


class Header:
    """The values of a header by lower-case key, without their braces. Empty ones are left out."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, dict[str, str]()
        require_room(path, path.stat().st_size)
        # Only class names need their letters, and they are checked where they are used.
        content = path.read_text("utf-8-sig", "replace").rstrip("\x1a\0")
        if "\0" in content:
            raise InputError(f"{path}: its encoding is not UTF-8. Save it as UTF-8.")
        for title, braced, bare in _SETTING.findall(content):
            key = " ".join(title.lower().replace("_", " ").split())
            if bare.lstrip().startswith("{"):
                raise self.fault(f"the brace after '{key[:40]}' is never closed")
            value = (braced if key.endswith("names") else re.sub(r"\n *;.*", "", braced)) or bare
            if value := value.strip():
                if key in _LAYOUT_KEYS and self.values.get(key, value).lower() != value.lower():
                    raise self.fault(f"'{key}' is both {self.values[key][:40]} and {value[:40]}")
                self.values[key] = value

    def fault(self, problem: str) -> InputError:
        """Return the error for something wrong in this header."""
        return InputError(f"{self.path}: {problem}. Correct the header, or export the file again.")

    def word(self, key: str) -> str:
        """Return a short value in lower case, without any comment after it."""
        return self.values.get(key, "").partition(";")[0].strip().strip("\"'").lower()

    def integer(self, key: str, default: int | None = None) -> int:
        """Return a whole number that is not negative."""
        word = self.word(key)
        if not word and default is None:
            raise self.fault(f"it has no '{key}'")
        match = re.fullmatch(r"\+?([0-9]{1,18})(\.0{0,2}|\.0{4,})?", word or str(default))
        if match is None:
            raise self.fault(f"'{key}' is '{word[:40]}', which is not a whole number")
        return int(match[1])

    def number(self, key: str) -> float | None:
        """Return a number, which may be NaN, or None if the key is absent."""
        word = self.word(key)
        with suppress(ValueError):
            return float(word)
        value = parse_number(word)
        if word and (value is None or could_be_thousands(word)):
            raise self.fault(f"'{key}' is '{word[:40]}', which is not a plain number")
        return value

    def items(self, key: str) -> list[str]:
        """Return a list's items."""
        listed = self.values.get(key, "").rstrip(", \t\n")
        return [" ".join(item.split()) for item in listed.split(",")] if listed else []

    def per_band(self, key: str) -> NDArray[np.float64]:
        """Return a number for each band."""
        values, bands = self._list_numbers(key), self.integer("bands")
        if len(values) != bands or not np.isfinite(values).all():
            raise self.fault(f"'{key}' is not a list of {bands} numbers, one a band")
        return values

    def find_wavelengths(self) -> NDArray[np.float64] | None:
        """Return the band centres in nm, from their list or from names such as ``450 nm``."""
        if "wavelength" in self.values:
            return to_nanometres(self._list_numbers("wavelength"), self.word("wavelength units"))
        return parse_wavelengths(self.items("band names"), None)

    def _list_numbers(self, key: str) -> NDArray[np.float64]:
        """Items that are parted by semicolons or spaces may have decimal commas."""
        items = re.findall(r"[^\s;]*[^\s;,]", self.values[key])
        if len(items) != self.integer("bands"):
            items = re.findall(r"[^\s,;]+", self.values[key])
        return np.array([parse_number(item) for item in items], np.float64)


def _find_binary(header: Path) -> Path:
    stem, beside = header.stem.lower(), _list_beside(header)
    found = [beside[stem + suffix] for suffix in _BINARY_SUFFIXES if stem + suffix in beside]
    alike = [
        p for p in beside.values() if p.stem.lower() == stem and not _OTHER_SUFFIX.search(p.name)
    ]
    found = [other for other in found or alike if other != header]
    if not found:
        raise InputError(f"{header}: its binary is missing. Put {header.stem}.img beside it.")
    if len(found) > 1 and found[0].name.lower() != stem:
        names = " or ".join(other.name for other in found)
        raise InputError(f"{header}: it could describe {names}. Pass the binary that you mean.")
    return found[0]


def _open_values(header: Header, binary: Path, interleave: str) -> Array:
    if interleave not in ("bsq", "bil", "bip"):
        raise header.fault(f"'interleave' is '{interleave[:40]}', not bsq, bil or bip")
    shape = [header.integer(_LENGTH_KEYS[axis]) for axis in parse_axes(interleave) or ()]
    if not all(shape):
        raise header.fault("'samples', 'lines' and 'bands' must all be at least 1")
    if re.search("[1-9]", header.word("major frame offsets") + header.word("minor frame offsets")):
        raise header.fault("frame offsets other than 0 are not supported")
    code = header.integer("data type")
    if code not in _TYPES:
        raise header.fault(f"'data type' {code} is complex, or not an ENVI type")
    order = header.integer("byte order", 0 if code == 1 else None)
    if order > 1:
        raise header.fault(f"'byte order' is {order}, not 0 or 1")
    dtype, offset = np.dtype("<>"[order] + _TYPES[code]), header.integer("header offset", 0)
    needed = offset + math.prod(shape) * dtype.itemsize
    data: Array
    is_packed = header.integer("file compression", 0)
    with gzip.open(binary) if is_packed else binary.open("rb") as file:
        if is_packed:
            require_room(binary, needed)
            if len(content := file.read(needed)) < needed:
                raise header.fault(f"its binary unpacks to {len(content)} bytes, not {needed}")
            data = np.frombuffer(content, dtype, offset=offset).reshape(shape)
        else:
            data = RawArray(binary, shape, dtype, offset)
        file.seek(needed)
        surplus = file.read(_MAX_PADDING)
    if len(surplus) == _MAX_PADDING or surplus.strip(b"\r\n\x1a\0"):
        raise header.fault(
            f"{binary.name} ({binary.stat().st_size} bytes) holds more than the {needed} that are "
            "described, so the size, 'data type' or 'header offset' is wrong"
        )
    return data


def _read_class_names(header: Header, data: Array) -> dict[int, str]:
    names = header.items("class names")
    count = len(names)
    lacks_one = names and header.number("data ignore value") != count and (data[...] == count).any()
    if lacks_one or (names and header.integer("classes", count) != count):
        raise header.fault(
            f"its {count} class names do not match its classes. List one for each value from 0, "
            "the unclassified, with no comma inside a name"
        )
    return {value: name for value, name in enumerate(names) if name}


def parse_map_info(path: Path, text: str) -> tuple[tuple[float, ...], str | None]:
    """Return the transform in GDAL's order, and the coordinate system if it is a common one."""
    items = [item.strip().lower() for item in text.strip("{} ").split(",")]
    named = {key.strip(): value.strip() for key, _, value in (i.partition("=") for i in items)}
    projection, *listed = [item for item in items if "=" not in item] + [""] * 10
    numbers = np.array(
        [parse_number(n) for n in (*listed[:6], named.get("rotation") or "0")], float
    )
    col, row, east, north, dx, dy, angle = numbers.tolist()
    is_geographic = projection.startswith("geographic")
    # Only a zone may follow the six numbers. More of them come of decimal commas.
    has_more = listed[6 if is_geographic else 7][:1].isdigit()
    if has_more or not (np.isfinite(numbers).all() and dx and dy):
        raise InputError(
            f"{path}: its map info is not a projection and then six numbers with decimal points, "
            "so the cube cannot be placed. Correct that line, or remove it."
        )
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    if abs(angle) == 180:  # GDAL writes a south-up image so.
        cos, sin, row, dy = 1.0, 0.0, 2 - row, -dy
    x, y = east - (col - 1) * dx, north + (row - 1) * dy
    datum = re.sub(r"\W", "", listed[6 if is_geographic else 8])
    degrees, utm = next((c for name, c in _DATUMS.items() if re.fullmatch(name, datum)), (0, 0))
    zone, code = parse_number(listed[6]) or 0, degrees if is_geographic else 0
    if projection.startswith("utm") and utm and zone in range(1, 61):
        south = 32700 + int(zone) if degrees == 4326 else 0
        code = south if listed[7].startswith("s") else utm + int(zone)
    is_known = code and named.get("units", "meters") in ("meters", "degrees")
    transform = (x, dx * cos, dx * sin, y, dy * sin, -dy * cos)
    return transform, crs_from_epsg(code) if is_known else None
