"""ENVI: a text header beside a raw binary."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.io.arrays import RawArray
from capsule_zoo.scenes.io.axes import parse_axes
from capsule_zoo.scenes.io.limits import require_room
from capsule_zoo.scenes.scene import Array
from capsule_zoo_datasets.readers.shared import envi_header
from capsule_zoo_datasets.readers.shared.envi_header import Header, find_header_beside, is_header

_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_LENGTH_KEYS = {"rows": "lines", "cols": "samples", "bands": "bands"}
_BINARY_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".hyspex", ".envi")
# Files that often share a raster's name and are not its binary.
_OTHER_SUFFIX = re.compile(
    r"(?i)\.(hdr|csv|tsv|txt|roi|xml|(geo)?json|gpkg|sh[px]|dbf|prj|cpg|png|jpe?g|bmp|gif|tiff?"
    r"|mat|h5|hdf5?|he5|nc|np[yz]|sta|enp|ovr|aux|log|md|pdf|zip|xlsx?|bak|jp2|vrt)$"
)
_MAX_PADDING = 512


class ENVIReader(Reader):
    """ENVI rasters of every interleave, real type and byte order, by header or by binary."""

    # A binary has no signature of its own, so any reader that finds one comes first.
    priority = -3

    def recognises(self, path: Path, head: bytes) -> bool:
        is_other = _OTHER_SUFFIX.search(path.name) or head.startswith(b"EHFA_HEADER")
        return is_header(path) or not (is_other or find_header_beside(path) is None)

    def read(self, path: Path) -> dict[str, Variable]:
        header = Header(path if is_header(path) else find_header_beside(path) or path)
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
            transform, crs = envi_header.parse_map_info(header.path, place["map info"])
        variable = Variable(
            data,
            interleave,
            class_names=_read_class_names(header, data) if bands == 1 else {},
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


def _find_binary(header: Path) -> Path:
    stem, beside = header.stem.lower(), envi_header.list_beside(header)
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
