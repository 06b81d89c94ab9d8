"""Settling which axis of a 3-D array is which."""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.io.arrays import FileArray, rearranged
from capsule_zoo.scenes.io.limits import require_scene_shape, shape_text
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.io.variables import FEW_BANDS
from capsule_zoo.scenes.scene import Array, Metadata, Scene

Order = tuple[str, ...]

USUAL: Order = ("rows", "cols", "bands")
_BY_BAND_AXIS = {2: USUAL, 0: ("bands", "rows", "cols"), 1: ("rows", "bands", "cols")}
_INTERLEAVES = {"bip": 2, "bsq": 0, "bil": 1}
_SYNONYMS = {
    "rows": "row|line|y|h|height|lat|latitude|northing|downtrack|alongtrack",
    "cols": "col|column|sample|x|w|width|lon|longitude|easting|crosstrack|acrosstrack",
    "bands": "band|b|channel|wavelength|wl|wvl|lambda|spectral|spectrum",
}


def axis_order(text: str) -> Order | None:
    """Read ``bands,rows,cols``, ``band y x`` or ``bsq`` as an order of axes, if it is one."""
    names = re.findall(r"[a-z]+", text.lower().replace("_", ""))
    if len(names) == 1 and names[0] in _INTERLEAVES:
        return _BY_BAND_AXIS[_INTERLEAVES[names[0]]]
    order = tuple(
        next(
            (axis for axis, known in _SYNONYMS.items() if re.fullmatch(f"n?({known})s?", name)), ""
        )
        for name in names
    )
    if len(order) == 3 and order.count("bands") == 1 and order.count("") == 2:
        return _BY_BAND_AXIS[order.index("bands")]
    return order if sorted(order) == sorted(USUAL) else None


def settle_axes(
    path: Path,
    cube: Variable,
    asked: str | None,
    label_shapes: Collection[tuple[int, ...]] = (),
    bands: int | None = None,
) -> Order:
    """Return the order of the cube's axes.

    The user's word comes first, then the file's. Otherwise the evidence is the number of
    wavelengths, the shapes of possible label maps, and the number of ``bands`` expected.
    """
    stated = axis_order(cube.axes or "")
    if asked is not None:
        return _asked_order(path, asked, stated)
    if stated:
        return stated
    shape = cube.data.shape
    evidence = {}
    if cube.wavelengths is not None:
        count = len(cube.wavelengths)
        evidence[f"its {count} wavelengths"] = {a for a in range(3) if shape[a] == count}
    grids = {axis: shape[:axis] + shape[axis + 1 :] for axis in range(3)}
    evidence["the shape of the labels"] = {
        axis for axis, grid in grids.items() if grid in label_shapes
    } or {axis for axis, grid in grids.items() if grid[::-1] in label_shapes}
    if bands is not None and not any(evidence.values()):
        evidence[f"the model's {bands} bands"] = {a for a in range(3) if shape[a] == bands}
    evidence = {reason: axes for reason, axes in evidence.items() if axes}
    possible = {0, 1, 2}.intersection(*evidence.values())
    reasons, usual = " and ".join(evidence), axis_order(cube.usual_axes) or USUAL
    if len(possible) == 1:
        order = _BY_BAND_AXIS[possible.pop()]
        if order != usual:
            notice(f"{path}: going by {reasons}, its axes are {','.join(order)}.")
        return order
    band_axis = usual.index("bands")
    if band_axis in possible:
        rivals = {axis for axis in possible if _looks_more_spectral(cube.data, axis, band_axis)}
        if not rivals:
            notice(f"{path}: {shape_text(shape)} is read as {','.join(usual)}, as is usual.")
            return usual
        reasons, evidence = "its shape and values", {"": {band_axis, *rivals}}
    options = " or ".join(
        f"--axes {','.join(_BY_BAND_AXIS[axis])} ({shape[axis]} bands)"
        for axis in sorted(set().union(*evidence.values()))
    )
    raise InputError(
        f"{path}: going by {reasons}, the cube of {shape_text(shape)} can be read in more than "
        f"one way. Pass {options}."
    )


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


def _asked_order(path: Path, asked: str, stated: Order | None) -> Order:
    order = axis_order(asked)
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


def swapped(order: Order) -> str:
    """Return the value of ``--axes`` that exchanges rows and columns."""
    return ",".join({"rows": "cols", "cols": "rows"}.get(axis, axis) for axis in order)


def has_columns_first(variable: Variable) -> bool:
    """Say whether the file names an array's horizontal axis before its vertical one."""
    order = axis_order((variable.axes or "") + ",bands" * (len(variable.data.shape) == 2))
    return order is not None and order.index("cols") < order.index("rows")


def stored_like(cube: Variable, other: Variable) -> Variable:
    """Give a map whose axes have no names those of the cube beside it, if it has that shape."""
    order = axis_order(cube.axes or "")
    if order is None or other.axes is not None:
        return other
    lengths = {axis: n for axis, n in zip(order, cube.data.shape, strict=True) if axis != "bands"}
    fits = other.data.shape == tuple(lengths.values())
    return replace(other, axes=",".join(lengths)) if fits else other


def oriented(path: Path, cube: Variable, order: Order) -> Scene:
    """Return the variable as a scene of (rows, cols, bands), without labels."""
    data = rearranged(cube.data, [order.index(axis) for axis in USUAL])
    require_scene_shape(path, data.shape)
    if isinstance(data, FileArray):
        data.require_plausible()
    facts = {field.name: getattr(cube, field.name) for field in fields(Metadata)}
    if cube.wavelengths is not None and len(cube.wavelengths) != data.shape[2]:
        notice(f"{path}: it has {data.shape[2]} bands but not as many wavelengths: ignored.")
        del facts["wavelengths"]
    for name in ("good_bands", "scale", "offset", "transform"):
        values = 1 if facts[name] is None else facts[name]
        fits = name == "transform" or np.shape(values) in ((), (data.shape[2],))
        if not fits or not np.isfinite(values).all() or (name == "scale" and not np.any(values)):
            raise InputError(
                f"{path}: its {name} is not usable for a cube of {shape_text(data.shape)}. "
                "Correct it or remove it, or pass --axes if the bands are on another axis."
            )
    stated = axis_order(cube.axes or "")
    if facts.get("transform") and stated and order != stated:
        x, x_col, x_row, y, y_col, y_row = facts["transform"]
        facts |= {"transform": (x, x_row, x_col, y, y_row, y_col), "envi_georeference": {}}
    return Scene(data, source=str(path), **facts)
