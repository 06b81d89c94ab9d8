"""The text header of an ENVI raster."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import to_nanometres
from capsule_zoo.scenes.bands import parse_wavelengths
from capsule_zoo_datasets.readers.entries import numbers

MAX_HEADER_BYTES = 16 << 20
_LAYOUT_KEYS = ("samples", "lines", "bands", "data type", "interleave", "byte order")


def is_header(head: bytes) -> bool:
    """Say whether a file that starts with these bytes is an ENVI header."""
    lines = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").upper().splitlines()
    first = next((words for words in map(bytes.split, lines) if words and words[0][:1] != b";"), [])
    return first[:1] == [b"ENVI"] and (len(first) == 1 or b"=" in head)


def list_beside(path: Path) -> dict[str, Path]:
    """Return the files whose names begin like ``path``'s, by lower-case name. Its case wins."""
    alike = [p for p in path.parent.iterdir() if p.name.lower().startswith(path.stem.lower())]
    alike.sort(key=lambda other: other.name.startswith(path.stem))
    return {other.name.lower(): other for other in alike if other.is_file()}


def find_header_beside(path: Path) -> Path | None:
    """Return the ENVI header that is named after a file."""
    beside = list_beside(path)
    for stem in (path.name, path.stem):
        if header := beside.get(f"{stem}.hdr".lower()):
            with header.open("rb") as file:
                if is_header(file.read(4096)):
                    return header
    return None


class Header:
    """The values of a header by lower-case key, without their braces. Empty ones are left out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise self.fault(f"it is over the limit of {MAX_HEADER_BYTES >> 20} MiB for a header")
        self.values: dict[str, str] = {}
        # Only class names need their letters, and they are checked where they are used.
        content = path.read_text("utf-8-sig", "replace").rstrip("\x1a\0")
        if "\0" in content:
            raise InputError(f"{path}: its encoding is not UTF-8. Save it as UTF-8.")
        remaining = iter(content.split("\n"))
        key = ""
        for line in remaining:
            # The brace that opens a value may be on the line after its key.
            if not (key and key not in self.values and line.lstrip().startswith("{")):
                if "=" not in line or line.lstrip().startswith(";"):
                    continue
                key, _, line = line.partition("=")
                key = " ".join(key.lower().replace("_", " ").split())
            value = line.strip()
            if value.startswith("{"):
                parts = [value[1:]]
                depth = value.count("{") - value.count("}")
                while depth > 0:
                    if (more := next(remaining, None)) is None:
                        raise self.fault(f"the brace after '{key[:40]}' is never closed")
                    if more.lstrip().startswith(";") and not key.endswith("names"):
                        continue
                    parts.append(more)
                    depth += more.count("{") - more.count("}")
                value = "\n".join(parts).rpartition("}")[0].strip()
            if value:
                self._set(key, value)

    def _set(self, key: str, value: str) -> None:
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
        try:
            return float(word.replace(",", ".").replace("−", "-")) if word else None
        except ValueError:
            raise self.fault(f"'{key}' is '{word[:40]}', which is not a number") from None

    def items(self, key: str) -> list[str]:
        """Return a list's items."""
        listed = self.values.get(key, "").rstrip(", \t\n")
        return [" ".join(item.split()) for item in listed.split(",")] if listed else []

    def per_band(self, key: str, default: float) -> NDArray[np.float64]:
        """Return a number for each band, which is ``default`` if the key is absent."""
        bands = self.integer("bands")
        values = self._list_numbers(key) if key in self.values else np.full(bands, default)
        if len(values) != bands or not np.isfinite(values).all():
            raise self.fault(f"'{key}' is not a list of {bands} numbers, one a band")
        return values

    def find_wavelengths(self) -> NDArray[np.float64] | None:
        """Return the band centres in nm, from their list or from names such as ``450 nm``."""
        if "wavelength" in self.values:
            return to_nanometres(self._list_numbers("wavelength"), self.word("wavelength units"))
        return parse_wavelengths(self.items("band names"), None)

    def _list_numbers(self, key: str) -> NDArray[np.float64]:
        items = re.findall(r"[^\s,;]+", self.values[key])
        # Decimal commas, with semicolons or spaces between the items.
        spaced = re.findall(r"[^\s;]+", self.values[key])
        if len(spaced) == self.integer("bands"):
            items = [item.strip(",").replace(",", ".") for item in spaced]
        found = numbers(items)
        return np.empty(0) if found is None else found
