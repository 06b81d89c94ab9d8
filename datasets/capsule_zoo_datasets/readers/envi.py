"""ENVI: a text header beside a raw binary."""

import gzip
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import RawArray, Reader, Variable, require_memory
from capsule_zoo_datasets.readers.envi_header import (
    Header,
    find_header_beside,
    is_header,
    list_beside,
)
from capsule_zoo_datasets.readers.map_info import parse_map_info

_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_AXES = {"bsq": "bands,rows,cols", "bil": "rows,bands,cols", "bip": "rows,cols,bands"}
_BINARY_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".hyspex", ".envi")
# Files that often share a raster's name and are not its binary.
_OTHER_SUFFIXES = re.compile(
    r"\.(hdr|csv|tsv|txt|roi|xml|(geo)?json|gpkg|sh[px]|dbf|prj|cpg|png|jpe?g|bmp|gif|tiff?|mat"
    r"|h5|hdf5?|he5|nc|np[yz]|sta|enp|ovr|aux|log|md|pdf|zip|xlsx?|bak|jp2|vrt)"
)
_MAX_PADDING = 512
_GEOREFERENCE_KEYS = ("map info", "coordinate system string")


class ENVIReader(Reader):
    """ENVI rasters of every interleave, real type and byte order, by header or by binary."""

    # A binary has no signature of its own, so any reader that finds one comes first.
    priority = -3

    def recognises(self, path: Path, head: bytes) -> bool:
        return _header_of(path, head) is not None

    def read(self, path: Path) -> dict[str, Variable]:
        with path.open("rb") as file:
            header = Header(_header_of(path, file.read(4096)) or path)
        lengths = {
            axis: header.integer(key)
            for axis, key in (("cols", "samples"), ("rows", "lines"), ("bands", "bands"))
        }
        if not all(lengths.values()):
            raise header.fault("'samples', 'lines' and 'bands' must all be at least 1")
        _refuse_other_kinds(header)
        interleave = header.word("interleave") or "bsq" * (lengths["bands"] == 1)
        if interleave not in _AXES:
            raise header.fault(f"'interleave' is '{interleave[:40]}', not bsq, bil or bip")
        axes = _AXES[interleave]
        binary = _binary_of(path) if path == header.path else path
        data = _values(header, binary, [lengths[axis] for axis in axes.split(",")])
        names = _class_names(header, data) if lengths["bands"] == 1 else {}
        return {binary.name: Variable(data, axes, class_names=names, **_metadata(header))}


def _header_of(path: Path, head: bytes) -> Path | None:
    if is_header(head):
        return path
    is_other = _OTHER_SUFFIXES.fullmatch(path.suffix.lower()) or head.startswith(b"EHFA_HEADER")
    return None if is_other else find_header_beside(path)


def _binary_of(header: Path) -> Path:
    stem, beside = header.stem.lower(), list_beside(header)
    found = [beside[stem + suffix] for suffix in _BINARY_SUFFIXES if stem + suffix in beside] or [
        other
        for other in beside.values()
        if other.stem.lower() == stem and not _OTHER_SUFFIXES.fullmatch(other.suffix.lower())
    ]
    found = [other for other in found if other != header]
    if not found:
        raise InputError(
            f"{header}: its binary is missing. Put it beside the header, named {header.stem} or "
            f"{header.stem}.img (or .dat, .raw, .bsq, .bil, .bip)."
        )
    if len(found) > 1 and found[0].name.lower() != stem:
        raise InputError(
            f"{header}: it could describe {' or '.join(other.name for other in found)}. Pass the "
            "path of the binary that you mean."
        )
    return found[0]


def _refuse_other_kinds(header: Header) -> None:
    kind = header.word("file type")
    if re.search("spectral library|meta file|tiff|hdf", kind):
        raise InputError(
            f"{header.path}: its file type is '{kind[:40]}', not a raw image. Pass the image "
            "itself, or save it from ENVI as an ENVI Standard file."
        )
    if kind and not kind.startswith("envi"):
        notice(f"{header.path}: its file type is '{kind[:40]}'; it is read as a raw image.")
    for key in ("major frame offsets", "minor frame offsets"):
        if re.search("[1-9]", header.word(key)):
            raise header.fault(f"'{key}' other than 0 are not supported")


def _values(header: Header, binary: Path, shape: list[int]) -> RawArray | NDArray[Any]:
    code = header.integer("data type")
    if code not in _TYPES:
        kind = "complex, which cannot be classified" if code in (6, 9) else "not an ENVI type"
        raise header.fault(f"'data type' {code} is {kind}")
    order = header.integer("byte order", 0 if code == 1 else None)
    if order > 1:
        raise header.fault(f"'byte order' is {order}, not 0 or 1")
    dtype, offset = np.dtype("<>"[order] + _TYPES[code]), header.integer("header offset", 0)
    needed = offset + math.prod(shape) * dtype.itemsize
    data: RawArray | NDArray[Any]
    if header.integer("file compression", 0):
        require_memory(binary, needed)
        with gzip.open(binary) as packed:
            content, surplus = packed.read(needed), packed.read(_MAX_PADDING)
        if len(content) < needed:
            raise header.fault(f"its binary unpacks to {len(content)} bytes, not {needed}")
        data = np.frombuffer(content, dtype, offset=offset).reshape(shape)
    else:
        data = RawArray(binary, shape, dtype, offset)
        with binary.open("rb") as file:
            file.seek(needed)
            surplus = file.read(_MAX_PADDING)
    if len(surplus) == _MAX_PADDING or surplus.strip(b"\r\n\x1a\0"):
        raise header.fault(
            f"{binary.name} ({binary.stat().st_size} bytes) holds more than the {needed} that are "
            "described, so the size, 'data type' or 'header offset' is wrong"
        )
    return data


def _class_names(header: Header, data: RawArray | NDArray[Any]) -> dict[int, str]:
    names = header.items("class names")
    if "\ufffd" in "".join(names):
        raise InputError(f"{header.path}: its class names are not UTF-8. Save it as UTF-8.")
    count = len(names)
    if names and (
        header.integer("classes", count) != count
        or (header.number("data ignore value") != count and (data[...] == count).any())
    ):
        raise header.fault(
            f"its {count} class names do not match its classes. List one for each value from 0, "
            "the unclassified, with no comma inside a name"
        )
    return {value: name for value, name in enumerate(names) if value and name}


def _metadata(header: Header) -> dict[str, Any]:
    divisor = header.number("reflectance scale factor") or 1.0
    if not 1e-30 < divisor < 1e30:
        raise header.fault(f"'reflectance scale factor' is {divisor}, not a positive number")
    facts: dict[str, Any] = {"scale": 1 / divisor, "nodata": header.number("data ignore value")}
    if "data gain values" in header.values:
        facts["scale"] = header.per_band("data gain values", 1.0) / divisor
    if "data offset values" in header.values:
        facts["offset"] = header.per_band("data offset values", 0.0) / divisor
    if "bbl" in header.values:
        facts["good_bands"] = header.per_band("bbl", 1.0) != 0
    georeference = {k: header.values[k] for k in _GEOREFERENCE_KEYS if k in header.values}
    if "map info" in georeference:
        facts["transform"], facts["crs"] = parse_map_info(header.path, georeference["map info"])
    facts["crs"] = georeference.get("coordinate system string", facts.get("crs"))
    return facts | {"wavelengths": header.find_wavelengths(), "envi_georeference": georeference}
