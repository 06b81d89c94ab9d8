"""Settling which axis of a 3-D array is which."""

import re
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.limits import shape_text
from capsule_zoo.scenes.io.reader import FEW_BANDS, Variable
from capsule_zoo.scenes.scene import Array, Metadata, Scene

Order = tuple[str, ...]

USUAL: Order = ("rows", "cols", "bands")
_MAX_PIXELS, _MAX_BANDS = 1_000_000_000, 10_000
_BY_BAND_AXIS = (("bands", "rows", "cols"), ("rows", "bands", "cols"), USUAL)
_INTERLEAVES = dict(zip(("bsq", "bil", "bip"), _BY_BAND_AXIS, strict=True))
_SYNONYMS = {
    "rows": "n?(row|line|y|h|height|lat|latitude|northing|downtrack|alongtrack)s?",
    "cols": "n?(col|column|sample|x|w|width|lon|longitude|easting|crosstrack|acrosstrack)s?",
    "bands": "n?(band|b|channel|wavelength|wl|wvl|lambda|spectral|spectrum)s?",
}


def parse_axes(text: str | None) -> Order | None:
    """Read ``bands,rows,cols``, ``band y x`` or ``bsq`` as an order of axes, if it is one."""
    names = re.findall(r"[a-z]+", (text or "").lower().replace("_", ""))
    if len(names) == 1:
        return _INTERLEAVES.get(names[0])
    order = tuple(next((a for a in USUAL if re.fullmatch(_SYNONYMS[a], n)), "") for n in names)
    if sorted(order) == ["", "", "bands"]:
        return _BY_BAND_AXIS[order.index("bands")]
    return order if sorted(order) == sorted(USUAL) else None


def has_columns_first(variable: Variable) -> bool:
    """Say whether the file names an array's horizontal axis before its vertical one."""
    order = parse_axes((variable.axes or "") + ",bands" * (len(variable.data.shape) == 2))
    return order is not None and order.index("cols") < order.index("rows")


def choose_axes(
    path: Path,
    cube: Variable,
    asked: str | None,
    label_shapes: Collection[tuple[int, ...]],
    bands: int | None,
) -> Order:
    """Return the order of the cube's axes: as the user says, as the file says, or by evidence."""
    stated, order = parse_axes(cube.axes), parse_axes(asked)
    if asked is None:
        return stated or _infer_axes(path, cube, label_shapes, bands)
    if order is None:
        raise InputError(
            f"--axes {asked}: name rows, cols and bands once each, in the order that the file "
            "has them, for example --axes bands,rows,cols."
        )
    if stated and stated.index("bands") != order.index("bands"):
        raise InputError(
            f"{path}: the file says that its axes are {','.join(stated)}, which --axes {asked} "
            "contradicts. Leave --axes out."
        )
    return order


def _infer_axes(
    path: Path, cube: Variable, label_shapes: Collection[tuple[int, ...]], bands: int | None
) -> Order:
    """Go by the number of wavelengths and the labels' shape, or else by a model's bands."""
    shape, usual = cube.data.shape, parse_axes(cube.usual_axes) or USUAL
    count = None if cube.wavelengths is None else len(cube.wavelengths)
    grids = [shape[:axis] + shape[axis + 1 :] for axis in range(3)]
    evidence = {
        f"its {count} wavelengths": {a for a in range(3) if shape[a] == count},
        "the shape of the labels": {a for a in range(3) if grids[a] in label_shapes}
        or {a for a in range(3) if grids[a][::-1] in label_shapes},
    }
    if not any(evidence.values()):
        evidence = {f"the model's {bands} bands": {a for a in range(3) if shape[a] == bands}}
    evidence = {reason: axes for reason, axes in evidence.items() if axes}
    possible, reasons = {0, 1, 2}.intersection(*evidence.values()), " and ".join(evidence)
    if len(possible) > 1 and (own := usual.index("bands")) in possible:
        possible = {own, *(a for a in possible if _looks_more_spectral(cube.data, a, own))}
        reasons = "its shape and values"
    if len(possible) != 1:
        axes = sorted(possible or set().union(*evidence.values()))
        options = (f"--axes {','.join(_BY_BAND_AXIS[a])} ({shape[a]} bands)" for a in axes)
        raise InputError(
            f"{path}: going by {reasons}, the cube of {shape_text(shape)} can be read in more "
            f"than one way. Pass {' or '.join(options)}."
        )
    order = _BY_BAND_AXIS[possible.pop()]
    if order != usual or not evidence:
        notice(f"{path}: going by {reasons}, its axes are {','.join(order)}.")
    return order


def _looks_more_spectral(data: Array, axis: int, usual: int) -> bool:
    """Bands differ in level more than rows do, and are the short or the odd side of a cube."""
    shape = data.shape
    is_odd = shape[axis] != shape[usual] and shape.count(shape[usual]) == 2
    if shape[usual] <= FEW_BANDS or not (shape[axis] < shape[usual] or is_odd):
        return False
    middle = np.nan_to_num(data[tuple(slice(max(0, n // 2 - 32), n // 2 + 32) for n in shape)])
    levels = [np.median(middle, axis=tuple({0, 1, 2} - {kept})) for kept in (axis, usual)]
    rival, own, overall = (np.median(np.abs(v - np.median(v))) for v in (*levels, middle))
    return bool(rival > 2 * own and rival > overall / 3)


def orient_cube(path: Path, cube: Variable, order: Order) -> Scene:
    """Return the variable as a scene of (rows, cols, bands), without labels."""
    data = rearrange(cube.data, [order.index(axis) for axis in USUAL])
    rows, cols, bands = data.shape
    if not (0 < rows * cols <= _MAX_PIXELS and 0 < bands <= _MAX_BANDS):
        raise InputError(
            f"{path}: a cube of {shape_text(data.shape)} is outside the limits of {_MAX_PIXELS:,} "
            f"pixels and {_MAX_BANDS:,} bands. Crop it, or pass --axes if the bands are not last."
        )
    facts = {field.name: getattr(cube, field.name) for field in fields(Metadata)}
    facts["class_names"] = {i: name for i, name in cube.class_names.items() if i > 0}
    if cube.wavelengths is not None and len(cube.wavelengths) != bands:
        notice(f"{path}: it has {bands} bands but not as many wavelengths: ignored.")
        del facts["wavelengths"]
    for name in ("good_bands", "scale", "offset", "transform"):
        values = 1 if facts[name] is None else facts[name]
        fits = name == "transform" or np.shape(values) in ((), (bands,))
        if not fits or not np.isfinite(values).all() or (name == "scale" and not np.any(values)):
            raise InputError(
                f"{path}: its {name} is not usable for a cube of {shape_text(data.shape)}. "
                "Correct it or remove it, or pass --axes if the bands are on another axis."
            )
    if cube.transform and parse_axes(cube.axes) not in (None, order):
        x, x_col, x_row, y, y_col, y_row = cube.transform
        facts |= {"transform": (x, x_row, x_col, y, y_row, y_col), "envi_georeference": {}}
    return Scene(data, source=str(path), **facts)
