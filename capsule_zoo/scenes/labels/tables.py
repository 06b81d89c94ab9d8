"""Splitting a table of points into cells: delimited text, or ENVI's export of regions."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import decimal_mark, parse_number
from capsule_zoo.scenes.georeference import Points
from capsule_zoo.scenes.io.limits import list_first, shape_text
from capsule_zoo.scenes.labels.columns import simplify_title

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


def find_positions(header: list[str]) -> dict[str, tuple[int, int]]:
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
            if find_positions(header):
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
    position = [index for pair in find_positions(header).values() for index in pair]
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


def parse_regions(path: Path, text: str, grid: tuple[int, ...]) -> tuple[Table, list[str]]:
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
    header = next((header for header in reversed(headers) if find_positions(header)), None)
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
