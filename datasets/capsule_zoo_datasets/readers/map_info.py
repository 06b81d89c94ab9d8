"""ENVI's ``map info``, which NEON uses too."""

import math
import re
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import crs_from_epsg

# For each datum, the EPSG codes of its longitude and latitude and of its northern UTM zone 0.
_DATUMS = {
    "wgs84|wgs1984": (4326, 32600),
    "northamerica1983|nad83": (4269, 26900),
    "northamerica1927|nad27": (4267, 26700),
    "etrs89|etrs1989": (4258, 25800),
    "european1950": (4230, 23000),
}


def parse_map_info(path: Path, text: str) -> tuple[tuple[float, ...], str | None]:
    """Return the transform in GDAL's order, and the coordinate system if it is a common one."""
    items = [item.strip().lower() for item in text.strip("{} ").split(",")]
    named = {key.strip(): value.strip() for key, _, value in (i.partition("=") for i in items)}
    listed = [item for item in items if "=" not in item]
    try:
        col, row, east, north, dx, dy = map(float, listed[1:7])
        angle = float(named.get("rotation") or 0)
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    except ValueError:
        col = row = east = north = dx = dy = angle = cos = sin = math.nan
    x, y = east - (col - 1) * dx, north + (row - 1) * dy
    # GDAL writes a south-up image as a rotation of 180 degrees.
    is_flipped = abs(angle) == 180
    transform = (
        (x, dx, 0.0, y, 0.0, dy) if is_flipped else (x, dx * cos, dx * sin, y, dy * sin, -dy * cos)
    )
    # Only a zone may follow the six numbers. More of them come of decimal commas.
    after = "".join(listed[7:8] if listed[0].startswith("geographic") else listed[8:9])
    if after[:1].isdigit() or not (all(map(math.isfinite, transform)) and dx and dy):
        raise InputError(
            f"{path}: its map info is not a projection and then six numbers with decimal points, "
            "so the cube cannot be placed. Correct that line, or remove it."
        )
    code = _epsg_code(listed) if named.get("units", "meters") in ("meters", "degrees") else None
    return transform, crs_from_epsg(code) if code else None


def _epsg_code(listed: list[str]) -> int | None:
    is_utm = listed[0].startswith("utm")
    datum = re.sub(r"\W", "", "".join(listed[9:10] if is_utm else listed[7:8]))
    codes = next((codes for name, codes in _DATUMS.items() if re.fullmatch(name, datum)), None)
    if codes is None:
        return None
    if listed[0].startswith("geographic"):
        return codes[0]
    if not is_utm or not re.fullmatch(r"([1-9]|0[1-9]|[1-5][0-9]|60)(\.0*)?", listed[7]):
        return None
    zone = int(float(listed[7]))
    if listed[8].startswith("s"):
        return 32700 + zone if codes[0] == 4326 else None
    return codes[1] + zone
