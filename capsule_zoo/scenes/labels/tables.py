"""Labels from a table of points: delimited text, or ENVI's export of regions."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import decimal_mark, parse_number
from capsule_zoo.scenes.georeference import LONGITUDE_LATITUDE, Points, could_be_degrees, to_pixels
from capsule_zoo.scenes.io.limits import list_first, read_text, shape_text
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.classes import (
    LabelMap,
    NoOverlapError,
    check_ids,
    drop_disputed,
    number_names,
)
from capsule_zoo.scenes.labels.columns import read_classes, simplify_title
from capsule_zoo.scenes.labels.legend import collect_colours
from capsule_zoo.scenes.scene import Scene

_PIXEL = r"(pixel|px|image|img)?({})(index|idx|no|number)?|(pixel|px|file|image){a}|{a}pixel|{i}"
_MAP = r"(utm)?{}(ing)?|(map|utm){a}|{a}(map|utm)|(utm)?{i}"
_XY = r"(point|pos|coord)?{}(coord|coordinate|pos)?"
# The names of the (horizontal, vertical) columns for each kind of position, best kind first.
_POSITIONS = {
    "index": (
        _PIXEL.format("cols?|columns?|sample", a="x", i="j"),
        _PIXEL.format("rows?|line", a="y", i="i"),
    ),
    "map": (_MAP.format("east", a="x", i="e"), _MAP.format("north", a="y", i="n")),
    "xy": (_XY.format("x"), _XY.format("y")),
    "degrees": (r"(decimal)?(long?|lng|longitude)(dd|deg)?", r"(decimal)?lat(itude)?(dd|deg)?"),
}
_DELIMITERS = "\t;,|"
# Neither a colour nor a spreadsheet's error, such as #N/A or #DIV/0!, starts a comment.
_COMMENT = re.compile(r"#(?![0-9a-fA-F]{6}$|N/A$|[A-Z/0]+[!?]$)")

Rows = dict[int, list[str]]


@dataclass(frozen=True)
class Table:
    """Cells under a header. The rows are kept by their line numbers, for messages."""

    path: Path
    header: list[str]
    rows: Rows

    def column(self, index: int) -> list[str]:
        """Return the cells of one column."""
        return [cells[index] if index < len(cells) else "" for cells in self.rows.values()]

    def fault(self, row: int, problem: str) -> InputError:
        """Return an error that names the line of a row."""
        return InputError(f"{self.path}, line {list(self.rows)[row]}: {problem}")

    def find_decimal_mark(self, indices: Iterable[int]) -> str | None:
        """Return the decimal mark that the numbers in these columns show, if they show one."""
        marks = {decimal_mark(cell) for i in indices for cell in set(self.column(i))} - {None}
        return marks.pop() if len(marks) == 1 else None

    def numbers(self, indices: Iterable[int], decimal: str) -> Points:
        """Return some columns as (rows, columns) numbers."""
        cells = {index: self.column(index) for index in indices}
        parsed = {cell: parse_number(cell, decimal) for cell in set().union(*cells.values())}
        values = np.array([[parsed[cell] for cell in part] for part in cells.values()], float).T
        for row, at in np.argwhere(~np.isfinite(values))[:1]:
            title, cell = self.header[list(cells)[at]], list(cells.values())[at][row]
            raise self.fault(row, f"'{title}' is '{cell[:40]}'. Give a number there.")
        return values


def _find_positions(header: list[str]) -> dict[str, tuple[int, int]]:
    """Return the horizontal and vertical column of each kind of position that a header has."""
    names = [simplify_title(name[:80]) for name in header]
    # In "i, row, col" or "sample, row, col", the usual names are the ones meant.
    ranked = sorted(names, key=lambda name: (len(name) == 1, name in ("sample", "line")))
    found = {}
    for kind, patterns in _POSITIONS.items():
        across, down = ([n for n in ranked if re.fullmatch(pattern, n)] for pattern in patterns)
        if across and down:
            found[kind] = names.index(across[0]), names.index(down[0])
    return found


def parse_table(path: Path, text: str) -> Table:
    """Find the header and the delimiter. A table of bare numbers has an empty header."""
    lines = text.split("\n")
    starts = [number for number, line in enumerate(lines) if line.strip(" \t,;|")][:100]
    # A title may mention "row" and "col", so spaces part cells only if nothing else does.
    for start, delimiter in [*product(starts, _DELIMITERS), *product(starts, " ")]:
        for _, header in _split(path, [lines[start].lstrip("#% ")[:100_000]], delimiter):
            if _find_positions(header):
                rows = dict(_split(path, lines, delimiter, start + 1))
                return Table(path, header, _keep_points(path, header, rows))
    lines = ["" if line.startswith(("#", "sep=")) else line for line in lines]
    for delimiter in _DELIMITERS + " ":
        _, cells = next(_split(path, lines, delimiter), (0, []))
        if len(cells) >= 3 and None not in map(parse_number, cells[:2]):
            return Table(path, [], dict(_split(path, lines, delimiter)))
    raise InputError(
        f"{path}: it is no known raster, and as a table it has no columns that say where the "
        "points are. Give it a header such as row,col,class or x,y,class or lon,lat,class."
    )


def _split(
    path: Path, lines: list[str], delimiter: str, first: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty with their line numbers, after ``first`` lines."""
    rest = (line.replace("\t", " ") if delimiter == " " else line for line in lines[first:])
    stripped = (line.strip(" ") + "\n" for line in rest)
    reader, line = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True), first + 1
    for cells in reader:
        if any(re.search(rf"\n.*\d{re.escape(delimiter)} *-?\d", c) for c in cells if "\n" in c):
            raise InputError(f"{path}: a quote on line {line} is not closed. Close or remove it.")
        if any(map(str.strip, cells)):
            yield line, [cell.strip() for cell in cells]
        line = first + reader.line_num + 1


def _keep_points(path: Path, header: list[str], rows: Rows) -> Rows:
    """Leave out comments, repeated headers, and units above or totals below the points."""
    position = [index for pair in _find_positions(header).values() for index in pair]
    rows = {line: cells for line, cells in rows.items() if cells != header}
    # If every line starts with #, that is how its first column is written.
    kept = {line: cells for line, cells in rows.items() if not _COMMENT.match(cells[0])} or rows
    points = [
        line
        for line, cells in kept.items()
        if any(parse_number(cells[i]) is not None for i in position if i < len(cells))
        if not re.fullmatch(r"(grand )?(totals?|sum|count):?", cells[0].lower())
    ]
    if not points:
        raise InputError(f"{path}: there are no points below its header. Export it again.")
    kept = {line: cells for line, cells in kept.items() if points[0] <= line <= points[-1]}
    if skipped := sorted(rows.keys() - kept.keys()):
        notice(f"{path}: skipped as a comment, or as holding no point: line {list_first(skipped)}.")
    width = max(index for index, name in enumerate(header) if name) + 1
    for line in (line for line, cells in kept.items() if any(cells[width:])):
        raise InputError(
            f"{path}, line {line}: it has {len(kept[line])} cells under a header of {width}. Quote "
            "names and numbers that contain the delimiter, or part the cells with semicolons."
        )
    return kept


def is_envi_regions(text: str) -> bool:
    """Say whether a text is ENVI's export of regions of interest."""
    return bool(re.search(r"(?im)^; *(ENVI Output of ROIs|Number of ROIs)", text[:2000]))


def _parse_regions(path: Path, text: str, grid: tuple[int, ...]) -> tuple[Table, list[str]]:
    """Return the points of ENVI's export of regions of interest, and each one's region."""
    names = [name.strip() for name in re.findall(r"(?im)^\s*; *ROI name:(.*)", text)]
    counts = [int(count) for count in re.findall(r"(?im)^\s*; *ROI npts: *(\d{1,9})", text)]
    size = re.search(r"(?i); *File Dimension: *(\d{1,9}) *x *(\d{1,9})", text)
    if size and (int(size[2]), int(size[1])) != grid:
        raise InputError(
            f"{path}: its regions were drawn on an image of {size[2]} x {size[1]}, but the "
            f"cube is {shape_text(grid)} (rows x cols). Export them from this cube."
        )
    text = re.sub(r"(?i)\b(map|file) ([xy])\b", r"\1\2", text).replace(",", " ")
    headers = [line.split() for line in re.findall(r"(?m)^ *;([^:\n]*)$", text)]
    header = next((header for header in reversed(headers) if _find_positions(header)), None)
    if header is None:
        raise InputError(f"{path}: it has no X and Y columns. Export the regions with locations.")
    lines = enumerate(map(str.split, text.split("\n")), 1)
    rows = {line: cells for line, cells in lines if cells and cells[0][0] != ";"}
    if not rows or len(names) != len(counts) or sum(counts) != len(rows):
        raise InputError(
            f"{path}: its {len(names)} regions should have {sum(counts)} points, but it "
            f"lists {len(rows)}. It is truncated or was edited; export it again."
        )
    return Table(path, header, rows), np.repeat(names, counts).tolist()


def read_points(path: Path, scene: Scene, options: ReadOptions) -> LabelMap:
    """Read a table of points, ENVI regions of interest, or a label map written out as text."""
    if options.index_base not in (None, 0, 1):
        raise InputError(f"--index-base {options.index_base}: give 0 or 1.")
    text, grid = read_text(path), scene.shape[:2]
    if is_envi_regions(text):
        table, regions = _parse_regions(path, text, grid)
        classes = number_names(path, regions, list(dict.fromkeys(regions)), scene.class_names)
        by_name = dict(
            re.findall(r"(?im)^\s*; *ROI name: *(.*?)\s*; *ROI rgb value: *{(.*)}", text)
        )
        pairs = ((key, by_name.get(name, "")) for key, name in classes.names.items())
        classes = replace(classes, colours=collect_colours(pairs))
        if options.index_base is None:  # ENVI's X and Y count from 1, and its File X from 0.
            options = replace(options, index_base=int("index" not in _find_positions(table.header)))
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
    pixels = locate_points(table, scene, options)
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


def list_attributes(table: Table) -> tuple[dict[str, list[str]], str | None]:
    """Return the columns that are no positions, and the decimal mark that the positions show."""
    placing = {index for pair in _find_positions(table.header).values() for index in pair}
    attributes: dict[str, list[str]] = {}
    for index, name in enumerate(table.header):
        if name and index not in placing:
            attributes[f"{name} {index + 1}" if name in attributes else name] = table.column(index)
    return attributes, table.find_decimal_mark(placing)


def _read_attributes(table: Table, scene: Scene, key: str | None) -> LabelMap:
    attributes, decimal = list_attributes(table)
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


def locate_points(table: Table, scene: Scene, options: ReadOptions) -> Points:
    """Return each point as (column, row). All readings that fit the scene must agree."""
    positions = _find_positions(table.header)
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
    fitting, cause, misses = [], "", []
    for points in (first, second):
        try:
            fitting.append(_place_numbers(table, kind, points, scene, options))
        except InputError as fault:
            cause = f" Read one way: {fault}"
            misses.append(isinstance(fault, NoOverlapError))
    if len(fitting) == 1:
        return fitting[0]
    row, axis = np.argwhere(first != second)[0]
    doubt = f"the mark in {table.column(columns[axis])[row]} may part thousands or decimals"
    error = table.fault(row, f"{doubt}. Save the table without thousands separators.{cause}")
    raise NoOverlapError(str(error)) if misses == [True, True] else error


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
        raise (InputError if readings else NoOverlapError)(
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
