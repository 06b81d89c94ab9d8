"""A file of named arrays (HDF5, MATLAB, ``.npz``): which are rasters, and what describes them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import Variable
from capsule_zoo.scenes.bands import to_nanometres
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.axes import has_columns_first
from capsule_zoo.scenes.io.band_files import stack_bands
from capsule_zoo.scenes.labels.legend import collect_colours

# Metadata is read whole, so anything longer than this is not taken for it.
MAX_METADATA_VALUES = 1 << 20
_MAX_RASTERS = 1_000
_WAVELENGTHS = "(band|cent(er|re|ral))?wavelengths?|wv?ls?|wv|waves?|lambdas?|bandcent(er|re)s"
_FILLS = ("nodata(value)?", "fillvalue", "dataignorevalue", "missingvalue|nodatavals")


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


def _nearby(entries: Entries, path: str, pattern: str) -> Iterator[Entry]:
    """Yield the attributes and vectors whose names match, those nearest to ``path`` first."""
    matches = re.compile(pattern).fullmatch
    vectors = {n: e for n, e in entries.items() if matches(simplify(n)) and len(e.lengths) <= 1}
    for holder in dict.fromkeys((path, parent(path), "")):
        found = [entries.get(holder, Entry()).attribute(pattern)]
        found += [entry for name, entry in vectors.items() if holder in (parent(name), "")]
        yield from (entry for entry in found if entry.data is not None)


def nearest(entries: Entries, path: str, pattern: str) -> Entry:
    """Return the first of ``_nearby``, or an empty entry."""
    return next(_nearby(entries, path, pattern), Entry())


def list_rasters(path: Path, entries: Entries) -> dict[str, Variable]:
    """Return the 2-D and 3-D arrays of real numbers, each with what the file says about it."""
    rasters = {
        name: entry
        for name, entry in entries.items()
        if entry.data is not None and entry.data.dtype.kind in "biuf" and all(entry.data.shape)
        if len(entry.data.shape) >= (2 if entry.lengths else 3) and len(entry.lengths) <= 3
    }
    if len(rasters) > _MAX_RASTERS:
        raise InputError(f"{path}: it holds over {_MAX_RASTERS:,} rasters. Save the cube alone.")
    variables = {name: _describe_raster(path, entries, name) for name in rasters}
    if any(len(entry.lengths) == 3 for entry in rasters.values()):
        return variables
    # Without a cube, maps such as rhos_443 and rhos_482 that state a wavelength are its bands.
    families: dict[str, dict[float, str]] = {}
    for name, entry in rasters.items():
        if centre := entry.attribute("(radiation)?wavelength").number():
            families.setdefault(re.sub(r"[\d.]+", "*", name), {})[centre] = name
    for family, names in families.items():
        bands = [variables.pop(names[centre]) for centre in sorted(names)]
        centres = to_nanometres(sorted(names))
        axes = "cols,rows,bands" if has_columns_first(bands[0]) else "rows,cols,bands"
        variables[family] = replace(stack_bands(path, bands), axes=axes, wavelengths=centres)
    return variables


def _describe_raster(path: Path, entries: Entries, name: str) -> Variable:
    entry = entries[name]
    kept = list(range(len(entry.data.shape)))
    while len(kept) > 3:
        kept.remove(next(axis for axis in kept if entry.data.shape[axis] == 1))
    dimensions = [entry.dimensions[axis] for axis in kept if entry.dimensions]
    axes = ",".join(simplify(dimension) or "unnamed" for dimension in dimensions)
    stated = entry.attribute("axes|axisorder|dims|dimensions|arraydimensions").text()
    fills = [fill for pattern in _FILLS for fill in entry.attribute(pattern).numbers().tolist()]
    if entry.attribute("unsigned").text().lower() == "true":
        fills = [fill % 256**entry.data.dtype.itemsize for fill in fills]
    if not fills and len(entry.lengths) == 3:
        fills = nearest(entries, name, "nodata(value)?|dataignorevalue").numbers().tolist()
    divisor = entry.attribute("reflectancescalefactor").number() or 1.0
    good = nearest(entries, name, "goodbands|goodwavelengths|bbl").numbers() != 0
    return Variable(
        rearrange(entry.data, kept),
        axes if any(dimensions) else stated or None,
        # Often copied from an ENVI header, though the array was rearranged: it is only a hint.
        usual_axes=entry.attribute("interleave").text() or "rows,cols,bands",
        nodata=fills[0] if fills else None,
        fills=tuple(fill for fill in fills if fill != fills[0] and np.isfinite(fill)),
        has_alpha=bool(entry.attribute("hasalpha").number()),
        scale=_read_factor(entry.attribute("scalefactor"), 1 / divisor),
        offset=_read_factor(entry.attribute("addoffset"), 0.0),
        wavelengths=_find_wavelengths(entries, name) if len(kept) == 3 else None,
        good_bands=good if good.size else None,
        class_names=_find_class_names(path, entries, name),
        class_colours=_read_colours(entry.attribute("colours").numbers()),
        **_find_grid(entries, name, dimensions),
    )


def _read_colours(numbers: NDArray[Any]) -> dict[int, tuple[int, int, int]]:
    """Read rows of an id, red, green and blue."""
    rows = numbers.reshape(-1, 4) if numbers.size % 4 == 0 and np.isfinite(numbers).all() else ()
    return collect_colours((int(key), "{:g} {:g} {:g}".format(*levels)) for key, *levels in rows)


def _read_factor(entry: Entry, default: float) -> float | NDArray[Any]:
    values = entry.numbers()
    return (entry.number() or values) if values.any() and np.isfinite(values).all() else default


def _find_wavelengths(entries: Entries, name: str) -> NDArray[Any] | None:
    """Return the nearest list that fits an axis, or else one that will be reported as a misfit."""
    found = []
    for pattern in (f"({_WAVELENGTHS})(nm|um|3d)?", "bands?"):
        for entry in _nearby(entries, name, pattern):
            values, units = entry.numbers(), entry.attribute("units?").text()
            units = units or nearest(entries, name, "wavelengthunits?").text()
            # Whole numbers under the name "bands" are band numbers, unless they are too large.
            counts = pattern == "bands?" and not (units or (values % 1).any() or all(values >= 300))
            centres = None if counts or values.size < 2 else to_nanometres(values, units)
            found += [] if centres is None else [centres]
    return min(found, key=lambda centres: len(centres) not in entries[name].lengths, default=None)


def _find_class_names(path: Path, entries: Entries, name: str) -> dict[int, str]:
    names = entries[name].attribute("flagmeanings").text().split()
    ids = entries[name].attribute("flagvalues").numbers()
    if not names:
        names = nearest(entries, name, "(class|label|target)names").texts()
        ids = nearest(entries, name, "classids").numbers()
    if names and not ids.size:
        has_zero = re.fullmatch("background|undefined|unlabell?ed|unclassified", names[0].lower())
        ids = np.arange(len(names), dtype=np.float64) + (has_zero is None)
    if len(ids) != len(names) or not np.isfinite(ids).all():
        if names and len(entries[name].lengths) == 3:
            notice(f"{path}: it has {len(names)} class names for {len(ids)} ids: ignored.")
        return {}
    return {int(i): title for i, title in zip(ids, names, strict=True) if title}


def _find_grid(entries: Entries, name: str, dimensions: list[str]) -> dict[str, Any]:
    """Read the scene layout's attributes, or those of the CF conventions."""
    entry, group = entries[name], name[: name.rfind("/") + 1]
    mapping = entries.get(group + (entry.attribute("gridmapping").text() or "spatial_ref"), Entry())
    crs = entry.attribute("crs").text() or mapping.attribute("crswkt|spatialref").text()
    if code := re.fullmatch(r"(?:\+init=)?epsg:(\d{4,6})", crs.lower()):
        crs = crs_from_epsg(int(code[1]))
    # Coordinates come first, since xarray keeps a stale attribute when it crops.
    x = _read_axis(entries, dimensions, "x|lon|longitude|easting")
    y = _read_axis(entries, dimensions, "y|lat|latitude|northing")
    transform = (x[0], x[1], 0.0, y[0], 0.0, y[1]) if x and y else None
    for stated in (holder.attribute("(geo)?transform").numbers() for holder in (entry, mapping)):
        if transform is None and stated.size in (6, 9):
            is_affine_order = stated.size == 9 or stated[1] == stated[3] == 0
            transform = tuple((stated[[2, 0, 1, 5, 3, 4]] if is_affine_order else stated).tolist())
    keys = ("map info", "coordinate system string")
    envi = {key: text for key in keys if (text := entry.attribute(f"envi{simplify(key)}").text())}
    return {"crs": crs or None, "transform": transform, "envi_georeference": envi}


def _read_axis(entries: Entries, dimensions: list[str], pattern: str) -> list[float]:
    """Return the first edge and the step of evenly spaced pixel centres, or nothing."""
    name = next((name for name in dimensions if re.fullmatch(pattern, simplify(name))), "")
    centres = entries.get(name, Entry()).numbers()
    if len(centres) < 2 or np.array_equal(centres, np.arange(len(centres))):
        return []
    step = float(centres[-1] - centres[0]) / (len(centres) - 1)
    is_even = step and np.allclose(np.diff(centres), step, rtol=0.05, atol=0)
    return [float(centres[0]) - step / 2, step] if is_even else []
