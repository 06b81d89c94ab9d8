"""The colours of classes: as a file writes them, and a user's legend."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from PIL import ImageColor

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.text import class_name
from capsule_zoo.scenes.io.limits import file_head, list_first, read_text, reading
from capsule_zoo.scenes.labels.classes import fold_name
from capsule_zoo.scenes.scene import Colour

COLOUR_TITLE = r"(class|fill|marker|hex)?(colou?r|farbe|couleur)(code|hex)?|fill|hex(code)?|rgba?"
_TITLES = {
    "id": r"(class|label|pixel|grid)?(id|code|value|number|no|index)",
    "name": r"(class|label)?name|class|label|category|description|(land)?cover",
    "colour": COLOUR_TITLE,
    "red": "r(ed)?",
    "green": "g(reen)?",
    "blue": "b(lue)?",
}
# A line of a .clr file or of QGIS's colour map: id, red, green, blue, maybe alpha, maybe a name.
_BARE_LINE = r"(\d+)(?:\.0*)?((?:[\s,;]+\d+){3})(?:[\s,;]+\d+(?![^\s,;]))?(?:[\s,;]+(.*?))?[\s,;]*"


class _Entry(NamedTuple):
    id: str
    name: str
    colour: str


def parse_colour(text: str) -> Colour | None:
    """Read ``#1f78b4``, ``1f78b4``, ``31,120,180`` or a name such as ``dark green``."""
    levels = re.fullmatch(r"\(?(\d+)[\s,;]+(\d+)[\s,;]+(\d+)([\s,;].*|\))?", text.strip())
    word = "rgb({},{},{})".format(*levels.groups()) if levels else "".join(text.split())
    with suppress(ValueError):
        red, green, blue, *_ = ImageColor.getrgb(re.sub(r"(?i)^(?=[\da-f]{6}$)", "#", word))
        return (red, green, blue) if max(red, green, blue) < 256 else None
    return None


def collect_colours(pairs: Iterable[tuple[int, str]]) -> dict[int, Colour]:
    """Return each id's colour from pairs of an id and a text, leaving out what is no colour."""
    return {key: colour for key, text in dict(pairs).items() if (colour := parse_colour(text))}


def keep_telling(table: Mapping[int, Colour], ids: Collection[int]) -> dict[int, Colour]:
    """Return a file's colours for these ids, unless they are a grey ramp or repeat each other."""
    kept = {key: table[key] for key in ids if key > 0 and key in table}
    is_grey = all(len(set(colour)) == 1 for colour in kept.values())
    return {} if is_grey or 2 * len(set(kept.values())) <= len(kept) else kept


def read_legend(
    path: Path, ids: Collection[int], names: Mapping[int, str], *, ids_from_names: bool
) -> tuple[dict[int, str], dict[int, Colour]]:
    """Return the classes' names, with any that only the legend has, and its colours for them.

    An entry belongs to the class of its name or, if no class has that and the ids are not made
    up, to that of its id.
    """
    file_head(path)
    text = read_text(path).strip()
    with reading(path):
        entries = list(_read_style(text) if text.startswith("<") else _read_lines(text))
    by_name = {fold_name(name): key for key, name in names.items()}
    named = {by_name.get(fold_name(word)) for entry in entries for word in entry[:2]}
    found, colours = dict(names), dict[int, Colour]()
    for entry in entries:
        key = by_name.get(fold_name(entry.name)) or by_name.get(fold_name(entry.id))
        number = re.fullmatch(r"(\d+)([.,]0*)?", entry.id or entry.name)
        if key is None and number and not ids_from_names and int(number[1]) not in named:
            key = int(number[1])
        if key is None or key not in ids:
            continue
        colour = parse_colour(entry.colour)
        if entry.colour.strip() and (colour is None or colours.setdefault(key, colour) != colour):
            raise InputError(
                f"{path}: '{entry.colour.strip()[:40]}' is no colour, or is a second one, for "
                f"{class_name(key, names)}. Give it one, such as #1f78b4, 31 120 180 or navy."
            )
        if re.search(r"[^\d.,]", entry.name):
            found.setdefault(key, entry.name)
    plain = list_first(class_name(key, names) for key in sorted(ids) if key not in colours)
    if not colours:
        raise InputError(
            f"{path}: it gives no colour to any of the classes ({plain}). Pass a table with a "
            "header such as name,colour or id,name,red,green,blue, a .clr file or a QGIS style."
        )
    if plain:
        notice(f"{path}: it has no colour for {plain}.")
    return found, colours


def _read_style(text: str) -> Iterator[_Entry]:
    """Read a QGIS style of a paletted raster, or of a categorised layer."""
    root = ElementTree.fromstring(text)
    for item in (*root.iter("paletteEntry"), *root.iterfind(".//colorrampshader/item")):
        yield _Entry(item.get("value", ""), item.get("label", ""), item.get("color", ""))
    fills = {
        symbol.get("name"): setting.get("value") or setting.get("v", "")
        for symbol in root.iterfind(".//renderer-v2/symbols/symbol")
        for setting in symbol.iter()
        if "color" in (setting.get("name"), setting.get("k"))
    }
    for item in root.iterfind(".//categories/category"):
        yield _Entry(item.get("value", ""), item.get("label", ""), fills[item.get("symbol")])


def _read_lines(text: str) -> Iterator[_Entry]:
    """Read a table under a header, or else bare lines of numbers."""
    lines = [line.strip(" ") for line in text.split("\n")]
    for start, line in enumerate(lines[:100]):
        for delimiter in "\t;,| ":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = _find_columns(header)
            has_colour = "colour" in columns or columns.keys() >= {"red", "green", "blue"}
            if has_colour and columns.keys() & {"id", "name"}:
                rest = (f"{line}\n" for line in lines[start + 1 :])
                rows = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
                yield from (_read_row(row, columns) for row in rows)
                return
    for line in lines:
        if match := re.fullmatch(_BARE_LINE, line):
            yield _Entry(match[1], (match[3] or "").strip('"'), match[2].strip(" \t,;"))


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    titles = [re.sub(r"\(.*?\)|[\W_]", "", title.casefold()) for title in header]
    return {
        role: index
        for role, pattern in _TITLES.items()
        for index, title in enumerate(titles)
        if re.fullmatch(pattern, title)
    }


def _read_row(row: Sequence[str], columns: Mapping[str, int]) -> _Entry:
    cells = dict.fromkeys(_TITLES, "")
    cells |= {role: row[index].strip() for role, index in columns.items() if index < len(row)}
    colour = cells["colour"] or "{red} {green} {blue}".format(**cells)
    return _Entry(cells["id"], " ".join(cells["name"].split()), colour)
