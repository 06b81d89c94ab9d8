"""A file of named arrays (HDF5, MATLAB, ``.npz``), and looking things up in it by loose names."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Metadata is read whole, so anything longer than this is not taken for it.
MAX_METADATA_VALUES = 1 << 20


@dataclass(frozen=True)
class Entry:
    """An array or an attribute's value, which may be missing; for a group, only attributes."""

    data: Any = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()

    @property
    def lengths(self) -> tuple[int, ...]:
        """The shape without its axes of length 1."""
        return () if self.data is None else tuple(n for n in self.data.shape if n != 1)

    def attribute(self, pattern: str) -> "Entry":
        """Return the first attribute whose simplified name matches, or an empty entry."""
        found = (v for key, v in self.attributes.items() if re.fullmatch(pattern, simplify(key)))
        return next((Entry(np.ravel(value)) for value in found), Entry())

    def _values(self) -> NDArray[Any]:
        is_short = len(self.lengths) <= 1 and math.prod(self.lengths) <= MAX_METADATA_VALUES
        return np.ravel(self.data[...] if is_short and self.data is not None else [])

    def texts(self) -> list[str]:
        """Return the strings in a scalar or a short vector."""
        items = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in self._values())
        return [item.strip() for item in items if isinstance(item, str)]

    def text(self) -> str:
        """Return the strings as one, which is empty if there are none."""
        return ",".join(self.texts())

    def numbers(self) -> NDArray[np.float64]:
        """Return the numbers in a scalar or a short vector, even if they were written as text."""
        values = self._values()
        if values.dtype.kind not in "biuf":
            values = np.array(re.findall(r"[^\s,;{}\[\]()]+", self.text()))
        with suppress(ValueError):
            return values.astype(np.float64)
        return np.empty(0)

    def number(self) -> float | None:
        """Return the one number, if it is one."""
        values = self.numbers()
        return float(values[0]) if values.size == 1 else None


Entries = dict[str, Entry]
"""Entries by path, such as ``site/cube``. The root group's path is empty."""


def parent(path: str) -> str:
    """Return the path of the group or struct that holds ``path``."""
    return path.rpartition("/")[0]


@lru_cache(1 << 15)
def simplify(path: str) -> str:
    """Return a path's last part in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", path.rpartition("/")[2].lower())


def nearby(entries: Entries, path: str, pattern: str) -> Iterator[Entry]:
    """Yield the attributes and vectors whose names match, those nearest to ``path`` first."""
    matches = re.compile(pattern).fullmatch
    vectors = {n: e for n, e in entries.items() if matches(simplify(n)) and len(e.lengths) <= 1}
    for holder in dict.fromkeys((path, parent(path), "")):
        found = [entries.get(holder, Entry()).attribute(pattern)]
        found += [entry for name, entry in vectors.items() if holder in (parent(name), "")]
        yield from (entry for entry in found if entry.data is not None)


def nearest(entries: Entries, path: str, pattern: str) -> Entry:
    """Return the first of ``nearby``, or an empty entry."""
    return next(nearby(entries, path, pattern), Entry())
