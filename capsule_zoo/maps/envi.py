"""A map as an ENVI classification or score file.

GDAL's writer is not used: it misplaces a mirrored or sheared grid without a word.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, atomic_path, begins_with
from capsule_zoo.maps.raster import Raster
from capsule_zoo.scenes.georeference import crs_name, epsg_code

_DATA_TYPES = {"uint8": 1, "float32": 4, "uint16": 12, "uint32": 13}
_UTM_HEMISPHERES = {326: "North", 327: "South"}
_BINARY_SUFFIXES = (".img", ".dat", ".raw", ".bin")
# The format has no way to escape these.
_RESERVED = str.maketrans(",{}", ";()")


def list_outputs(header: Path) -> list[Output]:
    """Return the header, the values, and the statistics that a GIS may have left beside them."""
    binary, stem = _binary_path(header), header.with_suffix("")
    # A header finds its values by name, so a namesake would be read by mistake.
    rivals = {stem, Path(f"{binary}.hdr"), binary.with_suffix(".hdr")}
    rivals |= {Path(f"{stem}{suffix}") for suffix in _BINARY_SUFFIXES}
    if taken := sorted(rival for rival in rivals - {header, binary} if rival.is_file()):
        raise InputError(
            f"{header}: the map would be {header.name} and {binary.name}, but {taken[0].name} is "
            "there already and could be taken for one of them. Choose another name."
        )
    is_ours = begins_with(rb"ENVI\ndescription = \{capsule-zoo class (map|scores)\}")
    is_statistics = begins_with(rb"<PAMDataset")
    return [
        Output(header, is_ours),
        Output(binary, lambda _: is_ours(header)),
        Output(Path(f"{binary}.aux.xml"), lambda path: is_ours(header) and is_statistics(path)),
    ]


@contextmanager
def open_writer(header: Path, raster: Raster) -> Iterator[Raster]:
    """Write the header, and the values beside it."""
    binary, text = _binary_path(header), _format_header(header, raster)
    with atomic_path(header) as temporary_header, atomic_path(binary) as temporary:
        temporary_header.write_bytes(text.encode("utf-8"))
        with temporary.open("w+b") as file:
            yield raster.keep_in(file)
    Path(f"{binary}.aux.xml").unlink(missing_ok=True)


def _binary_path(header: Path) -> Path:
    """Return where the values of ``map.hdr`` or ``map.img.hdr`` go: ``map.img``."""
    stem = header.with_suffix("")
    return stem if stem.suffix.lower() in _BINARY_SUFFIXES else header.with_suffix(".img")


def _format_header(path: Path, raster: Raster) -> str:
    kind = "scores" if raster.scores else "map"
    fields: dict[str, object] = {
        "description": f"{{capsule-zoo class {kind}}}",
        "samples": raster.shape[1],
        "lines": raster.shape[0],
        "bands": len(raster.band_names),
        "header offset": 0,
        "file type": "ENVI Classification" if raster.indexed else "ENVI Standard",
        "data type": _DATA_TYPES[raster.dtype.name],
        "interleave": "bip" if raster.scores else "bsq",
        "byte order": 0,
        "data ignore value": raster.nodata,
        **{key: f"{{{text}}}" for key, text in _georeference(path, raster).items()},
        "band names": _braced(raster.band_names),
    }
    if raster.indexed:
        names, colours = raster.list_names(), raster.colours
        lookup = (", ".join(map(str, colours.get(i, (0, 0, 0)))) for i in range(len(names)))
        fields["classes"] = len(names)
        fields["class names"] = _braced(name or "unused" for name in names)
        fields["class lookup"] = "{\n " + ",\n ".join(lookup) + "}"
    return "ENVI\n" + "".join(f"{key} = {value}\n" for key, value in fields.items())


def _braced(items: Iterable[str]) -> str:
    return "{\n " + ",\n ".join(item.translate(_RESERVED) for item in items) + "}"


def _georeference(path: Path, raster: Raster) -> dict[str, str]:
    """Return the scene's own ENVI keys, or ones that say the same as its transform and CRS."""
    scene, keys = raster.scene, dict(raster.scene.envi_georeference)
    if "map info" in keys or scene.transform is None:
        return keys
    x, x_col, x_row, y, y_col, y_row = map(float, scene.transform)
    angle = math.atan2(x_row, x_col) if x_row else 0.0
    cos, sin = math.cos(angle), math.sin(angle)
    width, height = x_col * cos + x_row * sin, y_col * sin - y_row * cos
    if not np.allclose((y_col, y_row), (height * sin, -height * cos), 0, 1e-7 * abs(height)):
        raise InputError(
            f"{path}: the grid of {scene.source} is sheared, or rotated with oblong pixels, which "
            "an ENVI header cannot describe. Write a .tif instead."
        )
    name, details = crs_name(scene.crs or "Arbitrary").translate(_RESERVED), ""
    code = epsg_code(scene.crs or "") or 0
    series, zone = divmod(code, 100)
    if series in _UTM_HEMISPHERES and 1 <= zone <= 60:
        name, details = "UTM", f", {zone}, {_UTM_HEMISPHERES[series]}, WGS-84, units=Meters"
    elif code == 4326:
        name, details = "Geographic Lat/Lon", ", WGS-84, units=Degrees"
    rotation = f", rotation={math.degrees(angle)!r}" if angle else ""
    keys["map info"] = f"{name}, 1, 1, {x!r}, {y!r}, {width!r}, {height!r}{details}{rotation}"
    if scene.crs:
        keys["coordinate system string"] = raster.parse_crs().to_wkt()
    return keys
