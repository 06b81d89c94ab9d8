"""Labels from a table of points, in pixels or in map coordinates."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo.scenes.georeference import (
    LONGITUDE_LATITUDE,
    Points,
    could_be_degrees,
    inside,
    to_pixels,
)
from capsule_zoo.scenes.io.limits import shape_text
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.text import read_text
from capsule_zoo.scenes.labels.classes import LabelMap, check_ids, number_names, settle_claims
from capsule_zoo.scenes.labels.columns import read_classes
from capsule_zoo.scenes.labels.tables import (
    Table,
    is_roi_export,
    parse_roi_export,
    parse_table,
    position_columns,
)
from capsule_zoo.scenes.scene import Scene

# Two readings of a table agree if no point moves this far, in pixels.
_SAME_PLACE = 0.75


def read_table(path: Path, scene: Scene, options: ReadOptions) -> LabelMap:
    """Read a table of points, ENVI regions of interest, or a label map written out as text."""
    if options.index_base not in (None, 0, 1):
        raise InputError(f"--index-base {options.index_base}: give 0 or 1.")
    text = read_text(path)
    if is_roi_export(text):
        table, base = parse_roi_export(path, text, scene.shape[:2])
        if options.index_base is None and "row" in table.header:
            options = replace(options, index_base=base)
        regions = table.column(2)
        ids, names = number_names(path, list(dict.fromkeys(regions)), scene.class_names)
        classes = LabelMap(np.array([ids[name] for name in regions], np.int32), names, True)
    else:
        table = parse_table(path, text)
        if not table.header:
            widths = {len(cells) for _, cells in table.rows}
            if widths != {3} or (len(table.rows), 3) == scene.shape[:2]:
                return _read_grid(table, scene)
            table = _name_columns(table, scene)
        classes = _read_attributes(table, scene, options.labels_key)
    pixels = _locate_points(table, scene, options)
    on_scene = inside(pixels, scene)
    if not on_scene.all():
        notice(f"{path}: {(~on_scene).sum()} of its {len(pixels)} points lie outside the scene.")
    kept = on_scene & (classes.ids > 0)
    cols, rows = pixels[kept].astype(np.intp).T
    highest = np.zeros(scene.shape[:2], np.int32)
    np.maximum.at(highest, (rows, cols), classes.ids[kept])
    lowest = highest.copy()
    np.minimum.at(lowest, (rows, cols), classes.ids[kept])
    return settle_claims(path, classes, lowest, highest)


def _read_attributes(table: Table, scene: Scene, key: str | None) -> LabelMap:
    placing = {index for pair in position_columns(table.header).values() for index in pair}
    attributes: dict[str, list[str]] = {}
    for index, name in enumerate(table.header):
        if name and index not in placing:
            attributes[f"{name} {index + 1}" if name in attributes else name] = table.column(index)
    decimal = table.find_decimal_mark(placing)
    is_whole_map = len(table.rows) == scene.shape[0] * scene.shape[1]
    return read_classes(table.path, attributes, key, scene.class_names, decimal, is_whole_map)


def _name_columns(table: Table, scene: Scene) -> Table:
    """Three bare columns are row, col, class, unless they could as well be x, y, class."""
    table = replace(table, header=["row", "col", "class"])
    if inside(table.numbers((0, 1), "."), scene).all():
        raise InputError(
            f"{table.path}: it has no header, and its points fit the scene in either order. Add "
            "a first line, row,col,class or x,y,class."
        )
    return table


def _read_grid(table: Table, scene: Scene) -> LabelMap:
    rows, cols, _ = scene.shape
    if len(table.rows) != rows or any(len(cells) != cols for _, cells in table.rows):
        raise InputError(
            f"{table.path}: it has no header, and its {len(table.rows)} lines of "
            f"{len(table.rows[0][1])} cells are not a label map of {rows} x {cols}. If it lists "
            "points, give it a header such as row,col,class."
        )
    grid = np.zeros((rows, cols))
    for row, (_, cells) in enumerate(table.rows):
        values = [0 if cell.lower() in ("", "nan") else parse_number(cell) for cell in cells]
        if None in values:
            raise table.fault(row, f"'{cells[values.index(None)][:40]}' is not a class id.")
        grid[row] = values
    return LabelMap(check_ids(table.path, grid, {}))


def _locate_points(table: Table, scene: Scene, options: ReadOptions) -> Points:
    """Return each point as (column, row). All readings that fit the scene must agree."""
    positions = position_columns(table.header)
    if options.labels_crs is not None and len(positions) > 1:
        positions.pop("index", None)
    elif options.index_base is not None and positions.keys() & {"index", "xy"}:
        kind = "index" if "index" in positions else "xy"
        positions = {kind: positions[kind]}
    readings, faults = {}, []
    for kind, columns in positions.items():
        decimal = table.find_decimal_mark(columns)
        try:
            readings[kind] = _place_columns(table, kind, columns, decimal, scene, options)
        except InputError as fault:
            faults.append(fault)
    titles = " and ".join(", ".join(table.header[i] for i in pair) for pair in positions.values())
    # Unless the coordinates confirm them, a row and a column may be those of a field plot.
    is_unconfirmed = list(readings) == ["index"] and len(positions) > 1
    if not readings:
        raise faults[-1]
    if is_unconfirmed or not _agree(list(readings.values())):
        raise InputError(
            f"{table.path}: {titles} do not give the same places on {scene.source}. Pass "
            "--index-base 0 or 1 to use pixels, or --labels-crs to use map coordinates, or remove "
            "the columns that are not meant."
        )
    return next(iter(readings.values()))


def _agree(readings: list[Points]) -> bool:
    return all(np.allclose(other, readings[0], rtol=0, atol=_SAME_PLACE) for other in readings)


def _place_columns(
    table: Table,
    kind: str,
    columns: tuple[int, int],
    decimal: str | None,
    scene: Scene,
    options: ReadOptions,
) -> Points:
    """Place one pair of columns. A number such as 1,120 is tried as thousands and as decimals."""
    first, second = (table.numbers(columns, decimal or mark) for mark in ".,")
    if np.array_equal(first, second):
        return _place_numbers(table, kind, first, scene, options)
    fitting, causes = [], []
    for points in (first, second):
        try:
            fitting.append(_place_numbers(table, kind, points, scene, options))
        except InputError as fault:
            causes.append(f" Read one way: {fault}")
    if len(fitting) == 1:
        return fitting[0]
    row, axis = np.argwhere(first != second)[0]
    raise table.fault(
        row,
        f"the mark in {table.column(columns[axis])[row]} may part thousands or decimals. Save the "
        f"table without thousands separators.{''.join(causes[:1])}",
    )


def _place_numbers(
    table: Table, kind: str, points: Points, scene: Scene, options: ReadOptions
) -> Points:
    is_whole = not (points % 1).any()
    if kind == "index" and not is_whole:
        row = int((points % 1).any(axis=1).argmax())
        raise table.fault(row, "rows and columns are whole numbers. Map coordinates go under x, y.")
    crs = options.labels_crs
    is_open = kind == "xy" and crs is None
    if kind == "index" or (is_open and (scene.transform is None or options.index_base is not None)):
        if not is_whole and options.index_base is None and np.ptp(points, axis=0).max() < 1:
            raise table.fault(0, f"x and y look like degrees, but {scene.source} is not on a map.")
        return _place_indices(table, np.floor(points), scene, options.index_base)
    crs = crs or (LONGITUDE_LATITUDE if kind == "degrees" else None)
    readings = [to_pixels(points, crs, scene, table.path)]
    if is_open and scene.crs and could_be_degrees(points) and not is_whole:
        readings.append(to_pixels(points, LONGITUDE_LATITUDE, scene, table.path))
    readings = [pixels for pixels in readings if inside(pixels, scene).any()]
    if is_open and is_whole and inside(points, scene).all():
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
    on_scene = inside(centres, scene)
    if not on_scene.all():
        col, row = points[on_scene.argmin()]
        hint = "Correct or remove them, or pass --index-base 1 if the first is 1, as in MATLAB."
        if inside(centres[:, ::-1], scene).all():
            hint += " They would fit with rows and columns exchanged: check the header."
        elif scene.transform is None and not on_scene.any():
            hint = f"If they are map coordinates, {scene.source} needs a georeference: it has none."
        raise table.fault(
            int(on_scene.argmin()),
            f"row {row:.10g}, column {col:.10g} is outside the scene of "
            f"{shape_text(scene.shape[:2])}, counting from {base or 0}; so are "
            f"{(~on_scene).sum() - 1} other points. {hint}",
        )
    if base is None and points.min() > 0:
        notice(f"{table.path}: pixels are counted from 0. For MATLAB's, pass --index-base 1.")
    return centres
