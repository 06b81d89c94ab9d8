"""The general rules for a file of named arrays: which are rasters, and what describes them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import Variable, crs_from_epsg, rearranged, to_nanometres
from capsule_zoo.scenes.io.axes import has_columns_first
from capsule_zoo.scenes.io.stacks import stack_bands
from capsule_zoo_datasets.readers.entries import (
    Entries,
    Entry,
    attribute,
    nearby,
    nearest,
    number,
    numbers,
    parent,
    plain,
    text,
    texts,
)
from capsule_zoo_datasets.readers.flattened import unflattened

MAX_RASTERS = 1_000

_WAVELENGTHS = (
    r"((band|cent(er|re|ral))?wavelengths?|wls?|wvls?|wv|waves?|lambdas?|bandcent(er|re)s)"
    r"(nm|um|3d)?"
)
_BACKGROUND = r"background|undefined|unlabell?ed|unclassified"


def variables_of(
    path: Path, entries: Entries, *, column_major: bool = False
) -> dict[str, Variable]:
    """Return the 2-D and 3-D arrays of real numbers, each with what the file says about it.

    ``column_major`` is the format's usual order for pixels that are flattened into one axis.
    """
    entries = unflattened(path, entries, column_major)
    rasters = {
        name: entry
        for name, entry in entries.items()
        if entry.data is not None and entry.data.dtype.kind in "biuf" and all(entry.data.shape)
        if len(entry.data.shape) >= (2 if entry.lengths else 3) and len(entry.lengths) <= 3
    }
    if len(rasters) > MAX_RASTERS:
        raise InputError(
            f"{path}: it holds {len(rasters):,} rasters, over the limit of {MAX_RASTERS:,}. Save "
            "the cube and its labels in a file of their own."
        )
    about = {name: e for name, e in entries.items() if name in rasters or len(e.lengths) <= 1}
    variables = {name: _variable(path, about, name) for name in rasters}
    if any(len(entry.lengths) == 3 for entry in rasters.values()):
        return variables
    # Without a cube, maps such as rhos_443 and rhos_482 that state a wavelength are its bands.
    families: dict[str, dict[float, str]] = {}
    for name, entry in rasters.items():
        if centre := number(attribute(entry, "(radiation)?wavelength")):
            families.setdefault(re.sub(r"[\d.]+", "*", name), {})[centre] = name
    for family, names in families.items():
        bands = [variables.pop(names[centre]) for centre in sorted(names)]
        centres = to_nanometres(sorted(names))
        axes = "cols,rows,bands" if has_columns_first(bands[0]) else "rows,cols,bands"
        variables[family] = replace(stack_bands(path, bands), axes=axes, wavelengths=centres)
    return variables


def _variable(path: Path, entries: Entries, name: str) -> Variable:
    entry = entries[name]
    assert entry.data is not None
    shape = entry.data.shape
    kept = list(range(len(shape)))
    while len(kept) > 3:
        kept.remove(next(axis for axis in kept if shape[axis] == 1))
    data = rearranged(entry.data, kept)
    dimensions = [entry.dimensions[axis] for axis in kept] if entry.dimensions else []
    fills = _list_fills(entry)
    stated = text(attribute(entry, "axes|axisorder|dims|dimensions|arraydimensions"))
    variable = Variable(
        data,
        ",".join(plain(n) or "unnamed" for n in dimensions) if any(dimensions) else stated or None,
        nodata=fills[0] if fills else None,
        fills=tuple(fill for fill in fills if fill != fills[0] and np.isfinite(fill)),
        has_alpha=bool(attribute(entry, "hasalpha")),
        class_names=_class_names(path, entries, name),
        **_georeference(entries, name, dimensions),
        **_scaling(entry),
    )
    if len(kept) == 2:
        return variable
    if not fills and len(entry.lengths) == 3:
        fill = nearest(entries, name, "nodata(value)?|dataignorevalue")
        variable = replace(variable, nodata=number(fill))
    good = numbers(nearest(entries, name, "goodbands|goodwavelengths|bbl"))
    return replace(
        variable,
        # Often copied from an ENVI header, though the array was rearranged: it is only a hint.
        usual_axes=text(attribute(entry, "interleave")) or variable.usual_axes,
        wavelengths=_wavelengths(entries, name, data.shape),
        good_bands=None if good is None else good != 0,
    )


def _list_fills(entry: Entry) -> list[float]:
    fills: list[float] = []
    for pattern in ("nodata(value)?", "fillvalue", "dataignorevalue", "missingvalue|nodatavals"):
        values = numbers(attribute(entry, pattern))
        fills += [] if values is None else values.tolist()
    if entry.data is not None and entry.data.dtype.kind == "u" and attribute(entry, "unsigned"):
        return [fill % 256**entry.data.dtype.itemsize for fill in fills]
    return fills


def _wavelengths(entries: Entries, name: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    """Return the nearest list that fits an axis, or else one that will be reported as a misfit."""
    misfit = None
    for pattern in (_WAVELENGTHS, "bands?"):
        for entry in nearby(entries, name, pattern):
            values = numbers(entry.small())
            if values is None or values.size == 1:
                continue
            units = attribute(entry, "units?")
            units = nearest(entries, name, "wavelengthunits?") if units is None else units
            # Whole numbers under the name "bands" are band numbers, unless they are too large.
            if (
                pattern == "bands?"
                and units is None
                and not (values % 1).any()
                and values.min() < 300
            ):
                continue
            centres = to_nanometres(values, text(units))
            if centres is not None and len(centres) in shape:
                return centres
            misfit = centres if misfit is None else misfit
    return misfit


def _scaling(entry: Entry) -> dict[str, Any]:
    scaling: dict[str, Any] = {}
    divisor = number(attribute(entry, "reflectancescalefactor"))
    if divisor:
        scaling["scale"] = 1 / divisor
    for field, pattern in (("scale", "scalefactor"), ("offset", "addoffset")):
        values = numbers(attribute(entry, pattern))
        if values is not None and np.isfinite(values).all() and values.any():
            scaling[field] = float(values[0]) if values.size == 1 else values
    return scaling


def _class_names(path: Path, entries: Entries, name: str) -> dict[int, str]:
    names = text(attribute(entries[name], "flagmeanings")).split()
    ids = numbers(attribute(entries[name], "flagvalues"))
    if not names:
        names = texts(nearest(entries, name, "(class|label|target)names"))
        ids = numbers(nearest(entries, name, "classids"))
    if not names:
        return {}
    if "\ufffd" in "".join(names):
        raise InputError(f"{path}: its class names are not UTF-8. Save them as UTF-8.")
    if ids is None:
        first = 0 if re.fullmatch(_BACKGROUND, names[0].lower()) else 1
        return {i: title for i, title in enumerate(names, first) if i > 0 and title}
    if len(ids) != len(names) or not np.isfinite(ids).all():
        if len(entries[name].lengths) == 3:
            notice(f"{path}: it has {len(names)} class names for {len(ids)} ids: ignored.")
        return {}
    return {int(i): title for i, title in zip(ids, names, strict=True) if i > 0 and title}


def _georeference(entries: Entries, name: str, dimensions: list[str]) -> dict[str, Any]:
    """Read the scene layout's attributes, or those of the CF conventions."""
    entry = entries[name]
    prefix = f"{parent(name)}/".lstrip("/")
    mapping = entries.get(prefix + (text(attribute(entry, "gridmapping")) or "spatial_ref"))
    crs = text(attribute(entry, "crs")) or text(attribute(mapping, "crswkt|spatialref"))
    if code := re.fullmatch(r"(?:\+init=)?epsg:(\d{4,6})", crs.lower()):
        crs = crs_from_epsg(int(code[1]))
    # Coordinates come first, since xarray keeps a stale attribute when it crops.
    transform = _from_coordinates(entries, dimensions)
    for holder in (entry, mapping):
        stated = numbers(attribute(holder, "(geo)?transform"))
        if transform is None and stated is not None and stated.size in (6, 9):
            is_affine_order = stated.size == 9 or stated[1] == stated[3] == 0
            transform = stated[[2, 0, 1, 5, 3, 4]] if is_affine_order else stated
    envi = {
        key: value
        for key in ("map info", "coordinate system string")
        if (value := text(attribute(entry, f"envi{plain(key)}")))
    }
    return {
        "crs": crs or None,
        "transform": None if transform is None else tuple(transform.tolist()),
        "envi_georeference": envi,
    }


def _from_coordinates(entries: Entries, dimensions: list[str]) -> NDArray[np.float64] | None:
    """Derive a transform from evenly spaced coordinates of the pixels' centres."""
    steps = []
    for pattern in ("x|lon|longitude|easting", "y|lat|latitude|northing"):
        name = next((d for d in dimensions if re.fullmatch(pattern, plain(d))), "")
        centres = numbers(entries[name].small()) if name in entries else None
        if centres is None or len(centres) < 2 or np.array_equal(centres, np.arange(len(centres))):
            return None
        step = (centres[-1] - centres[0]) / (len(centres) - 1)
        if not step or not np.allclose(np.diff(centres), step, rtol=0.05, atol=0):
            return None
        steps.append((centres[0] - step / 2, step))
    (x, dx), (y, dy) = steps
    return np.array([x, dx, 0, y, 0, dy])
