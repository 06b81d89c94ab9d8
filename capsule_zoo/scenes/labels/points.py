"""Labels from a table of points, in pixels or in map coordinates."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo.scenes.georeference import LONGITUDE_LATITUDE, Points, could_be_degrees, to_pixels
from capsule_zoo.scenes.io.limits import read_text, shape_text
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.labels.classes import LabelMap, check_ids, drop_disputed, number_names
from capsule_zoo.scenes.labels.columns import read_classes
from capsule_zoo.scenes.labels.tables import Table, find_positions, parse_regions, parse_table
from capsule_zoo.scenes.scene import Scene


def read_points(path: Path, scene: Scene, options: ReadOptions) -> LabelMap:
    """Read a table of points, ENVI regions of interest, or a label map written out as text."""
    if options.index_base not in (None, 0, 1):
        raise InputError(f"--index-base {options.index_base}: give 0 or 1.")
    text, grid = read_text(path), scene.shape[:2]
    if re.search(r"(?im)^; *(ENVI Output of ROIs|Number of ROIs)", text[:2000]):
        table, regions = parse_regions(path, text, grid)
        classes = number_names(path, regions, list(dict.fromkeys(regions)), scene.class_names)
        if options.index_base is None:  # ENVI's X and Y count from 1, and its File X from 0.
            options = replace(options, index_base=int("index" not in find_positions(table.header)))
    else:
        table = parse_table(path, text)
        if not table.header:
            if set(map(len, table.rows.values())) != {3} or (len(table.rows), 3) == grid:
                return _read_grid(table, grid)
            table = replace(table, header=["row", "col", "class"])
            if _is_inside(table.numbers((0, 1), "."), scene).all():
                raise InputError(
                    f"{path}: it has no header, and its points fit the scene in either order. Add "
                    "a first line, row,col,class or x,y,class."
                )
        classes = _read_attributes(table, scene, options.labels_key)
    pixels = _locate_points(table, scene, options)
    on_scene = _is_inside(pixels, scene)
    if not on_scene.all():
        notice(f"{path}: {(~on_scene).sum()} of its {len(pixels)} points lie outside the scene.")
    kept = on_scene & (classes.ids > 0)
    cols, rows = pixels[kept].astype(np.intp).T
    highest = np.zeros(grid, np.int32)
    np.maximum.at(highest, (rows, cols), classes.ids[kept])
    lowest = highest.copy()
    np.minimum.at(lowest, (rows, cols), classes.ids[kept])
    return drop_disputed(path, classes, lowest, highest)


def _is_inside(pixels: Points, scene: Scene) -> NDArray[np.bool_]:
    return np.asarray(((pixels >= 0) & (pixels < scene.shape[1::-1])).all(axis=1))


def _read_attributes(table: Table, scene: Scene, key: str | None) -> LabelMap:
    placing = {index for pair in find_positions(table.header).values() for index in pair}
    attributes: dict[str, list[str]] = {}
    for index, name in enumerate(table.header):
        if name and index not in placing:
            attributes[f"{name} {index + 1}" if name in attributes else name] = table.column(index)
    decimal = table.find_decimal_mark(placing)
    is_whole_map = len(table.rows) == scene.shape[0] * scene.shape[1]
    return read_classes(table.path, attributes, key, scene.class_names, decimal, is_whole_map)


def _read_grid(table: Table, grid: tuple[int, int]) -> LabelMap:
    rows = [[c if c.lower() not in ("", "nan") else "0" for c in r] for r in table.rows.values()]
    values = [[parse_number(cell) for cell in cells] for cells in rows]
    if len(rows) != grid[0] or any(len(row) != grid[1] or None in row for row in values):
        raise InputError(
            f"{table.path}: it has no header, and is no label map of {shape_text(grid)} numbers. "
            "If it lists points, give it a header such as row,col,class."
        )
    return LabelMap(check_ids(table.path, np.array(values), {}))


def _locate_points(table: Table, scene: Scene, options: ReadOptions) -> Points:
    """Return each point as (column, row). All readings that fit the scene must agree."""
    positions = find_positions(table.header)
    if options.labels_crs is not None and len(positions) > 1:
        positions.pop("index", None)
    elif options.index_base is not None and positions.keys() & {"index", "xy"}:
        kind = "index" if "index" in positions else "xy"
        positions = {kind: positions[kind]}
    readings, faults = {}, []
    for kind, columns in positions.items():
        try:
            readings[kind] = _place_columns(table, kind, columns, scene, options)
        except InputError as fault:
            faults.append(fault)
    if not readings:
        raise faults[-1]
    # Unless the coordinates confirm them, a row and a column may be those of a field plot.
    if (faults and list(readings) == ["index"]) or not _agree(list(readings.values())):
        titles = (", ".join(table.header[i] for i in pair) for pair in positions.values())
        raise InputError(
            f"{table.path}: {' and '.join(titles)} do not give the same places on {scene.source}. "
            "Pass --index-base 0 or 1 to use pixels, or --labels-crs to use map coordinates."
        )
    return next(iter(readings.values()))


def _agree(readings: list[Points]) -> bool:
    return all(np.allclose(other, readings[0], rtol=0, atol=0.75) for other in readings)


def _place_columns(
    table: Table, kind: str, columns: tuple[int, int], scene: Scene, options: ReadOptions
) -> Points:
    """Place one pair of columns. A number such as 1,120 is tried as thousands and as decimals."""
    first, second = (table.numbers(columns, table.find_decimal_mark(columns) or m) for m in ".,")
    if np.array_equal(first, second):
        return _place_numbers(table, kind, first, scene, options)
    fitting, cause = [], ""
    for points in (first, second):
        try:
            fitting.append(_place_numbers(table, kind, points, scene, options))
        except InputError as fault:
            cause = f" Read one way: {fault}"
    if len(fitting) == 1:
        return fitting[0]
    row, axis = np.argwhere(first != second)[0]
    doubt = f"the mark in {table.column(columns[axis])[row]} may part thousands or decimals"
    raise table.fault(row, f"{doubt}. Save the table without thousands separators.{cause}")


def _place_numbers(
    table: Table, kind: str, points: Points, scene: Scene, options: ReadOptions
) -> Points:
    crs, base, is_whole = options.labels_crs, options.index_base, not (points % 1).any()
    if kind == "index" and not is_whole:
        row = int((points % 1).any(axis=1).argmax())
        raise table.fault(row, "rows and columns are whole numbers. Map coordinates go under x, y.")
    is_open = kind == "xy" and crs is None
    if kind == "index" or (is_open and (scene.transform is None or base is not None)):
        if not is_whole and base is None and np.ptp(points, axis=0).max() < 1:
            raise table.fault(0, f"x and y look like degrees, but {scene.source} is not on a map.")
        return _place_indices(table, np.floor(points), scene, base)
    systems = [crs or (LONGITUDE_LATITUDE if kind == "degrees" else None)]
    if is_open and scene.crs and could_be_degrees(points) and not is_whole:
        systems.append(LONGITUDE_LATITUDE)
    readings = [to_pixels(points, system, scene, table.path) for system in systems]
    readings = [pixels for pixels in readings if _is_inside(pixels, scene).any()]
    if is_open and is_whole and _is_inside(points, scene).all():
        readings.append(_place_indices(table, points, scene, None))
    if not readings or not _agree(readings):
        fault = "fit it in more than one way" if readings else "fall outside it"
        raise InputError(
            f"{table.path}: its points cannot be placed on {scene.source}: they {fault}. Name "
            "their coordinate system with --labels-crs (an EPSG code, or 'scene'), or pass "
            "--index-base 0 or 1 if x and y are pixels."
        )
    return readings[0]


def _place_indices(table: Table, points: Points, scene: Scene, base: int | None) -> Points:
    centres = points - (base or 0) + 0.5
    outside = np.flatnonzero(~_is_inside(centres, scene))
    if len(outside):
        hint = "Correct or remove them, or pass --index-base 1 if the first is 1, as in MATLAB."
        if _is_inside(centres[:, ::-1], scene).all():
            hint += " They would fit with rows and columns exchanged: check the header."
        elif scene.transform is None and len(outside) == len(points):
            hint = f"If they are map coordinates, {scene.source} needs a georeference: it has none."
        col, row = points[outside[0]]
        place = f"row {row:.10g}, column {col:.10g}"
        size = f"{shape_text(scene.shape[:2])}, counting from {base or 0}"
        others = f"so are {len(outside) - 1} other points"
        raise table.fault(outside[0], f"{place} is outside the scene of {size}; {others}. {hint}")
    if base is None and points.min() > 0:
        notice(f"{table.path}: pixels are counted from 0. For MATLAB's, pass --index-base 1.")
    return centres
