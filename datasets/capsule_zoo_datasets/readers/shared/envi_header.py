"""The text header of an ENVI raster, and its ``map info``, which NEON uses too."""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.numbers import could_be_thousands, parse_number
from capsule_zoo.scenes.bands import parse_wavelengths, to_nanometres
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.io.limits import require_room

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


def is_header(path: Path) -> bool:
    """Say whether a file is an ENVI header."""
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(4096).replace(b"\0", b"")))


def list_beside(path: Path) -> dict[str, Path]:
    """Return the files whose names begin like ``path``'s, by lower-case name. Its case wins."""
    alike = [p for p in path.parent.iterdir() if p.name.lower().startswith(path.stem.lower())]
    alike.sort(key=lambda other: other.name.startswith(path.stem))
    return {other.name.lower(): other for other in alike if other.is_file()}


def find_header_beside(path: Path) -> Path | None:
    """Return the ENVI header that is named after a file."""
    found = map(list_beside(path).get, (f"{path.name}.hdr".lower(), f"{path.stem}.hdr".lower()))
    return next((header for header in found if header and is_header(header)), None)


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
