"""A file of named arrays (HDF5, MATLAB, ``.npz``), and looking things up in it by loose names."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes import Array

# Metadata is read whole, so anything longer than this is not taken for it.
MAX_METADATA_VALUES = 1 << 20


@dataclass(frozen=True)
class Entry:
    """An array with its attributes and its dimensions' names; for a group, only attributes."""

    data: Array | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()

    @property
    def lengths(self) -> tuple[int, ...]:
        """The shape without its axes of length 1."""
        return () if self.data is None else tuple(n for n in self.data.shape if n != 1)

    def small(self) -> NDArray[Any] | None:
        """Return the values of a scalar or a short vector."""
        if self.data is None or len(self.lengths) > 1:
            return None
        return np.ravel(self.data[...]) if math.prod(self.lengths) <= MAX_METADATA_VALUES else None


Entries = dict[str, Entry]
"""Entries by path, such as ``site/cube``. The root group's path is empty."""


def parent(path: str) -> str:
    """Return the path of the group or struct that holds ``path``."""
    return path.rpartition("/")[0]


@lru_cache(1 << 15)
def plain(path: str) -> str:
    """Return a path's last part in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", path.rpartition("/")[2].lower())


def numbers(value: Any) -> NDArray[np.float64] | None:
    """Return an attribute or a vector as numbers, even if they were written as text."""
    if value is None:
        return None
    values = np.ravel(value)
    try:
        if values.dtype.kind in "SUO":
            values = np.array(re.findall(r"[^\s,;{}\[\]()]+", " ".join(texts(value))))
        return values.astype(np.float64) if values.size and values.dtype.kind in "biufU" else None
    except ValueError:
        return None


def number(value: Any) -> float | None:
    """Return an attribute as one number, if it is one."""
    values = numbers(value)
    return float(values[0]) if values is not None and values.size == 1 else None


def texts(value: Any) -> list[str]:
    """Return the strings in an attribute or a vector."""
    items = [] if value is None else np.ravel(value).tolist()
    decoded = (item.decode(errors="replace") if isinstance(item, bytes) else item for item in items)
    return [item.strip() for item in decoded if isinstance(item, str)]


def text(value: Any) -> str:
    """Return an attribute as one string, which is empty if it holds none."""
    return ",".join(texts(value))


def attribute(entry: Entry | None, pattern: str) -> Any:
    """Return the first attribute whose plain name matches ``pattern``, or None."""
    attributes = {} if entry is None else entry.attributes
    return next((v for k, v in attributes.items() if re.fullmatch(pattern, plain(k))), None)


def nearby(entries: Entries, path: str, pattern: str) -> Iterator[Entry]:
    """Yield the attributes and vectors whose plain names match, those nearest to ``path`` first."""
    matches = re.compile(pattern).fullmatch
    vectors = {n: e for n, e in entries.items() if matches(plain(n)) and len(e.lengths) <= 1}
    for holder in dict.fromkeys((path, parent(path), "")):
        if (value := attribute(entries.get(holder), pattern)) is not None:
            yield Entry(np.ravel(value))
        for name, entry in vectors.items():
            if parent(name) == holder or (holder == "" and parent(name) != parent(path)):
                yield entry


def nearest(entries: Entries, path: str, pattern: str) -> NDArray[Any] | None:
    """Return the values of the first of ``nearby``."""
    found = (entry.small() for entry in nearby(entries, path, pattern))
    return next((values for values in found if values is not None), None)
