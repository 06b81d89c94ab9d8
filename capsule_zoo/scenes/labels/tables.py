"""Splitting a table of points into cells: delimited text, or ENVI's export of regions."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import decimal_mark, parse_number
from capsule_zoo.scenes.io.limits import shape_text
from capsule_zoo.scenes.labels.columns import plain

# The names of the (horizontal, vertical) columns for each kind of position, best kind first.
POSITIONS = {
    "index": (
        r"(pixel|px|image|img)?(col|cols|column|columns|sample)(index|idx|no|number)?|(pixel|px|file|image)x|xpixel|j",
        r"(pixel|px|image|img)?(row|rows|line)(index|idx|no|number)?|(pixel|px|file|image)y|ypixel|i",
    ),
    "map": (
        r"(utm)?east(ing)?|(map|utm)x|x(map|utm)|utme|e",
        r"(utm)?north(ing)?|(map|utm)y|y(map|utm)|utmn|n",
    ),
    "xy": (
        r"(point|pos|coord)?x(coord|coordinate|pos)?",
        r"(point|pos|coord)?y(coord|coordinate|pos)?",
    ),
    "degrees": (
        r"(decimal)?(lon|long|lng|longitude)(dd|deg)?",
        r"(decimal)?(lat|latitude)(dd|deg)?",
    ),
}
_DELIMITERS = "\t;,|"
_TITLE_LINES = 100
# Neither a colour nor a spreadsheet's error, such as #N/A or #DIV/0!, starts a comment.
_COMMENT = re.compile(r"#(?![0-9a-fA-F]{6}$|N/A$|[A-Z/0]+[!?]$)")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """Cells under a header. Each row comes with its line number, for messages."""

    path: Path
    header: list[str]
    rows: list[Row]

    def column(self, index: int) -> list[str]:
        """Return the cells of one column."""
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def fault(self, row: int, problem: str) -> InputError:
        """Return an error that names the line of a row."""
        return InputError(f"{self.path}, line {self.rows[row][0]}: {problem}")

    def find_decimal_mark(self, indices: Iterable[int]) -> str | None:
        """Return the decimal mark that the numbers in these columns show, if they show one."""
        marks = {decimal_mark(cell) for index in indices for cell in set(self.column(index))}
        marks.discard(None)
        return marks.pop() if len(marks) == 1 else None

    def numbers(self, indices: tuple[int, int], decimal: str) -> NDArray[np.float64]:
        """Return two columns as (n, 2) numbers."""
        columns = [[parse_number(cell, decimal) for cell in self.column(i)] for i in indices]
        values = np.array(columns, np.float64).T
        for row, axis in np.argwhere(~np.isfinite(values))[:1]:
            title, cell = self.header[indices[axis]], self.column(indices[axis])[row]
            raise self.fault(row, f"'{title}' is '{cell[:40]}'. Give a number there.")
        return values


def position_columns(header: list[str]) -> dict[str, tuple[int, int]]:
    """Return the horizontal and vertical column of each kind of position that a header has."""
    names = [plain(name[:80]) for name in header]
    found = {}
    for kind, patterns in POSITIONS.items():
        across, down = ([i for i, n in enumerate(names) if re.fullmatch(p, n)] for p in patterns)
        if across and down:
            # In "i, row, col" or "sample, row, col", the usual names are the ones meant.
            found[kind] = (
                min(across, key=lambda i: _rank(names[i])),
                min(down, key=lambda i: _rank(names[i])),
            )
    return found


def _rank(name: str) -> int:
    return 2 if len(name) == 1 else int(name in ("sample", "line"))


def _split(path: Path, lines: list[str], delimiter: str, first: int) -> Iterator[Row]:
    """Yield the rows that are not empty, from line ``first`` on, counting from 0."""
    rest = (line.replace("\t", " ") if delimiter == " " else line for line in lines[first:])
    reader = csv.reader(
        (line.strip(" ") + "\n" for line in rest), delimiter=delimiter, skipinitialspace=True
    )
    line = first + 1
    for cells in reader:
        if any(re.search(rf"\n.*\d{re.escape(delimiter)} *-?\d", c) for c in cells if "\n" in c):
            raise InputError(f"{path}: a quote on line {line} is not closed. Close or remove it.")
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield line, cells
        line = first + reader.line_num + 1


def parse_table(path: Path, text: str) -> Table:
    """Find the header and the delimiter. A table of bare numbers has an empty header."""
    lines = text.split("\n")
    starts = [number for number, line in enumerate(lines) if line.strip(" \t,;|")][:_TITLE_LINES]
    # A title may mention "row" and "col", so spaces part cells only if nothing else does.
    for start, delimiter in [*product(starts, _DELIMITERS), *product(starts, " ")]:
        for _, header in _split(path, [lines[start].lstrip("#% ")[:100_000]], delimiter, 0):
            if position_columns(header):
                rows = _split(path, lines, delimiter, start + 1)
                return _checked(Table(path, header, _records(path, header, rows)))
    lines = ["" if line.startswith(("#", "sep=")) else line for line in lines]
    for delimiter in _DELIMITERS + " ":
        _, cells = next(_split(path, lines, delimiter, 0), (0, []))
        if len(cells) >= 3 and None not in map(parse_number, cells[:2]):
            return Table(path, [], list(_split(path, lines, delimiter, 0)))
    raise InputError(
        f"{path}: it is no known raster, and as a table it has no columns that say where the "
        "points are. Give it a header such as row,col,class or x,y,class or lon,lat,class."
    )


def _records(path: Path, header: list[str], rows: Iterator[Row]) -> list[Row]:
    """Leave out comments, repeated headers, and units above or totals below the points."""
    position = [index for pair in position_columns(header).values() for index in pair]
    below = [row for row in rows if row[1] != header]
    # If every line starts with #, that is how its first column is written.
    records = [row for row in below if not _COMMENT.match(row[1][0])] or below

    def is_point(row: Row) -> bool:
        cells = [row[1][index] for index in position if index < len(row[1])]
        is_total = re.fullmatch(r"(grand )?(totals?|sum|count):?", row[1][0].lower())
        return not is_total and any(parse_number(cell) is not None for cell in cells)

    points = [at for at, row in enumerate(records) if is_point(row)]
    if not points:
        raise InputError(f"{path}: there are no points below its header. Export it again.")
    records = records[points[0] : points[-1] + 1]
    kept = {line for line, _ in records}
    if skipped := [str(line) for line, _ in below if line not in kept]:
        notice(
            f"{path}: skipped as a comment, or as holding no point: line "
            f"{', '.join(skipped[:10])}{', ...' * (len(skipped) > 10)}."
        )
    return records


def _checked(table: Table) -> Table:
    width = max(index for index, name in enumerate(table.header) if name) + 1
    for row, (_, cells) in enumerate(table.rows):
        if any(cells[width:]):
            raise table.fault(
                row,
                f"it has {len(cells)} cells under a header of {width}. Put quotes around names "
                "and numbers that contain the delimiter, or part the cells with semicolons.",
            )
    return table


def is_roi_export(text: str) -> bool:
    """Say whether the text is ENVI's export of regions of interest."""
    return bool(re.search(r"^; *(ENVI Output of ROIs|Number of ROIs)", text[:2000], re.I | re.M))


def parse_roi_export(path: Path, text: str, grid: tuple[int, ...]) -> tuple[Table, int]:
    """Return the points as a table with their regions' names, and the base of their indices."""
    lines = list(enumerate((line.strip() for line in text.split("\n")), 1))
    comments = [line[1:].strip() for _, line in lines if line.startswith(";")]
    facts = [(key.lower(), value.strip()) for key, _, value in (c.partition(":") for c in comments)]
    names = [value for key, value in facts if key == "roi name"]
    counts = [parse_number(value) or 0 for key, value in facts if key == "roi npts"]
    size = tuple(int(n) for n in re.findall(r"\d{1,9}", dict(facts).get("file dimension", "")))
    if size and size[::-1] != grid:
        raise InputError(
            f"{path}: its regions were drawn on an image of {shape_text(size[::-1])}, but the "
            f"cube is {shape_text(grid)} (rows x cols). Export them from this cube."
        )
    titles = [re.sub(r"(?i)\b(map|file) ([xy])\b", r"\1\2", comment) for comment in comments]
    headers = [title.replace(",", " ").split() for title in titles if ":" not in title]
    header = next((h for h in reversed(headers) if position_columns(h)), None)
    if header is None:
        raise InputError(
            f"{path}: the export has no X and Y columns, so its points have no place. Export "
            "the regions again with their locations."
        )
    points = [(n, line.replace(",", " ").split()) for n, line in lines if line[:1] not in ";"]
    if not points or len(names) != len(counts) or sum(counts) != len(points) or min(counts) < 0:
        raise InputError(
            f"{path}: its {len(names)} regions should have {sum(counts):.0f} points, but it "
            f"lists {len(points)}. It is truncated or was edited; export it again."
        )
    kind, position = min(position_columns(header).items(), key=lambda item: item[0] == "map")
    regions = np.repeat(np.arange(len(names)), [int(count) for count in counts])
    rows = [
        (line, [*(cells[i] if i < len(cells) else "" for i in position), names[k]])
        for (line, cells), k in zip(points, regions, strict=True)
    ]
    axes = ["col", "row"] if kind in ("index", "xy") else [header[i] for i in position]
    return Table(path, [*axes, "class"], rows), int(kind != "index")
