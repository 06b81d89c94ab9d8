"""Which attributes of points or polygons are the class's id and its name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import WRITER
from capsule_zoo._base.numbers import could_be_thousands, parse_number
from capsule_zoo.scenes.io.reader import match_key
from capsule_zoo.scenes.labels.classes import (
    LabelMap,
    check_ids,
    find_class_id,
    fold_name,
    is_background,
    is_undecided,
    number_names,
    sort_key,
)
from capsule_zoo.scenes.labels.legend import COLOUR_TITLE, collect_colours, keep_telling

_CLASS = (
    r"(class|classe|klasse|clase|label|category|gt|groundtruth|(land)?cover|landuse|lulc|lc|crop"
    r"|species|vegetation|habitat|target|c|mc)(id|code|value|num|number|no|index|name|label|type)?"
)
_ID_OR_NAME = r"id|(grid)?code|value|dn|name|type|description"
_SERIAL = r"(ogc)?fid|[go]id|objectid\d?|index|unnamed0"
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "#div/0!", "#value!", "#ref!", "#name?"}
_BLANKS |= {"unlabelled", "unlabeled", "unclassified"}


def simplify_title(name: str) -> str:
    """Return a column's name in lower case, without units in brackets, spaces or punctuation."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.casefold())


class _Column:
    """``values`` holds each record's number or folded text, or None where it is blank."""

    def __init__(self, title: str, cells: Sequence[str], decimal: str | None) -> None:
        self.title, self.cells = title, cells
        filled = {cell for cell in set(cells) if fold_name(cell) not in _BLANKS}
        numbers = {cell: parse_number(cell, decimal) for cell in filled}
        self.is_text = None in numbers.values()
        meanings = {cell: fold_name(cell) if self.is_text else numbers[cell] for cell in filled}
        self.values = [meanings.get(cell) for cell in cells]
        self.distinct = set(meanings.values())
        self.repeats = len(self.distinct) < len(cells) - self.values.count(None)
        self.spellings = {c: " ".join(unicodedata.normalize("NFC", c).split()) for c in filled}
        is_amount = re.search(r"%|percent|pct|\(.*\)|\[.*\]|^\W*cover\W*$", title[:80].lower())
        is_whole = all(number is not None and number.is_integer() for number in numbers.values())
        # 2: called a class. 1: called an id or a name. 0: might be either. -1: a measurement.
        self.rank = -1
        if re.fullmatch(_CLASS, simplify_title(title)) and (self.is_text or not is_amount):
            self.rank = 2
        elif self.is_text or (is_whole and not is_amount):
            self.rank = int(bool(re.fullmatch(_ID_OR_NAME, simplify_title(title))))

    def pair_with(self, other: "_Column") -> bool:
        """Say whether the two correspond one to one, blanks aside."""
        pairs = {pair for pair in zip(self.values, other.values, strict=True) if None not in pair}
        return 0 < len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def read_classes(
    path: Path,
    attributes: Mapping[str, Sequence[str]],
    key: str | None,
    known: Mapping[int, str],
    decimal: str | None = ".",
    is_whole_map: bool = False,
) -> LabelMap:
    """Return the class of each point or polygon, from its attributes as text.

    Only in a table of the whole map is it plain that a class of 0 means unlabelled.
    """
    chosen, partner = find_class_columns(path, attributes, key, known, decimal)
    if any(list_designs(attributes)):
        return _read_answers(path, chosen, known)
    numbers, names = (partner, chosen) if chosen.is_text else (chosen, partner)
    if names and any(re.search("[\udc80-\udcff]", name) for name in names.spellings):
        raise InputError(
            f"{path}: '{names.title}' is not UTF-8, and no .cpg file names its encoding. Save the "
            "layer as UTF-8, or put the encoding, such as 1252, in a .cpg file beside it."
        )
    has_zero = numbers is not None and _has_class_zero(numbers, names)
    if numbers and has_zero and key is None and not is_whole_map:
        raise InputError(
            f"{path}: '{numbers.title}' gives a class the id 0, which means unlabelled. Number the "
            f"classes from 1, or pass --labels-key '{numbers.title}' to leave those entries out."
        )
    if numbers and not (has_zero and key and chosen.is_text):
        classes = _keep_ids(path, numbers, names, decimal)
    else:
        records = [chosen.spellings.get(cell, "") for cell in chosen.cells]
        classes = number_names(path, records, sorted(set(records) - {""}, key=sort_key), known)
    if blank := int((classes.ids == 0).sum()):
        notice(f"{path}: {blank} of its entries are unlabelled: '{chosen.title}' is blank or 0.")
    for title, cells in attributes.items():
        if re.fullmatch(COLOUR_TITLE, simplify_title(title)):
            pairs = zip(classes.ids.tolist(), cells, strict=True)
            table = collect_colours((key, cell) for key, cell in pairs if cell)
            classes = replace(classes, colours=keep_telling(table, table) or classes.colours)
    return classes


def _read_answers(path: Path, column: _Column, known: Mapping[int, str]) -> LabelMap:
    """Read what was typed into a file of ``sample``, where ids and names mean ``known`` classes."""
    answers = [column.spellings.get(cell, "") for cell in column.cells]
    given = sorted({answer for answer in answers if not is_undecided(answer)}, key=sort_key)
    numbers = [answer for answer in given if parse_number(answer) is not None]
    texts = [answer for answer in given if answer not in numbers]
    if texts and not known:
        if numbers:
            raise InputError(
                f"{path}: '{column.title}' has both ids and names, such as {numbers[0]} and "
                f"'{texts[0]}', and nothing here links them. Type only ids, or only names."
            )
        return number_names(path, answers, texts, known)
    # Ids go first, so that none of them is given to a new name.
    names = dict(known)
    ids = {answer: max(0, find_class_id(path, answer, names)) for answer in numbers + texts}
    for key in sorted(names.keys() - known.keys()) if known else ():
        notice(f"{path}: '{names[key]}' is a new class, with the id {key}.")
    records = np.array([ids.get(answer, 0) for answer in answers], np.int32)
    return LabelMap(records, names, ids_from_names=True) if known else LabelMap(records)


def find_class_columns(
    path: Path,
    attributes: Mapping[str, Sequence[str]],
    key: str | None,
    known: Mapping[int, str],
    decimal: str | None,
) -> tuple[_Column, _Column | None]:
    """Return the column of classes, and any that gives ids to its names or names to its ids."""
    is_sample = any(list_designs(attributes))
    columns = {title: _Column(title, cells, decimal) for title, cells in attributes.items()}
    if key or is_sample:
        chosen = columns[match_key(path, columns, key or "class", "--labels-key")]
    else:
        chosen = _choose(path, list(columns.values()))
    if not chosen.distinct:
        advice = "Fill it in and save the file, or pick another" if is_sample else "Pick another"
        raise InputError(f"{path}: '{chosen.title}' is empty. {advice} with --labels-key.")
    if is_sample:  # Its strata and weights may pair with the classes, and are not their ids.
        return chosen, None
    return chosen, _find_partner(path, list(columns.values()), chosen, known, key is not None)


def list_designs(attributes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return how ``capsule-zoo sample`` says it chose each record; empty text for any other."""
    titled = {simplify_title(title): cells for title, cells in attributes.items()}
    cells = map(fold_name, titled.get("design", ()))
    return [cell.removeprefix(WRITER).strip() if cell.startswith(WRITER) else "" for cell in cells]


def _choose(path: Path, columns: list[_Column]) -> _Column:
    """Return the class column. Every column that could be it must tell the same story."""
    if not columns:
        raise InputError(f"{path}: it has places but no classes. Add a column called 'class'.")
    likely = [column for column in columns if column.rank == 2]
    if not likely:
        varied = [column for column in columns if column.rank >= 0 and len(column.distinct) > 1]
        likely = [c for c in varied or columns if c.repeats or (c.is_text and not _is_serial(c))]
        if not any(column.is_text or column.rank > 0 for column in likely):
            likely = []
    if not likely or not all(likely[0].pair_with(other) for other in likely[1:]):
        raise _ambiguous(path, likely or columns)
    texts = [column for column in likely if column.is_text]
    if not texts and any(column.values != likely[0].values for column in likely):
        raise _ambiguous(path, likely)
    return max(texts or likely, key=lambda column: column.rank)


def _is_serial(column: _Column) -> bool:
    """Say whether a column counts the records, as fid does, or P1, P2 and so on."""
    if column.repeats or column.rank == 2:
        return False
    if column.is_text:
        return len({re.sub(r"\d+", "", name) for name in column.spellings}) < len(column.distinct)
    return bool(re.fullmatch(_SERIAL, simplify_title(column.title))) or 0 in column.distinct


def _find_partner(
    path: Path, columns: list[_Column], chosen: _Column, known: Mapping[int, str], is_asked: bool
) -> _Column | None:
    """Return the ids of a column of names, or the names of a column of ids."""
    others = [c for c in columns if c.is_text != chosen.is_text and c.rank >= 0]
    others = [c for c in others if c.pair_with(chosen) and not _is_serial(c)]
    # With one record a class any two columns pair, and with one class any two constants do.
    if not chosen.repeats or len(chosen.distinct) == 1:
        is_known = chosen.distinct <= {fold_name(name) for name in known.values()}
        others = [c for c in others if c.rank > is_known or (c.is_text and chosen.rank < 2)]
    if not others:
        # Ids that would be the classes' own but for a second name, such as a misspelling.
        for ids in (c for c in columns if c.rank == 1 and not c.is_text and len(c.distinct) > 1):
            pairs = set(zip(ids.values, chosen.values, strict=True))
            is_split = len(pairs) == len(chosen.distinct) > len(ids.distinct)
            if is_split and chosen.is_text and not is_asked:
                shared = Counter(i for i, _ in pairs).most_common(1)[0][0]
                names = sorted(str(name) for i, name in pairs if i == shared)
                raise InputError(
                    f"{path}: one '{ids.title}' has several names in '{chosen.title}': "
                    f"{', '.join(names[:9])}. Correct them, or pick a column with --labels-key."
                )
        return None
    best = max(others, key=lambda column: (column.rank, len(column.distinct)))
    rivals = [c for c in others if c.rank == best.rank and c.values != best.values]
    if chosen.is_text and rivals:
        raise _ambiguous(path, [best, *rivals])
    return best


def _ambiguous(path: Path, columns: list[_Column]) -> InputError:
    titles = [column.title for column in columns]
    return InputError(
        f"{path}: it does not settle which column holds the classes: {', '.join(titles[:30])}. "
        f"Name it, for example --labels-key '{titles[0]}'."
    )


def _has_class_zero(numbers: _Column, names: _Column | None) -> bool:
    if names is None:
        return 0 in numbers.distinct
    pairs = zip(numbers.values, names.values, strict=True)
    return any(number == 0 and not is_background(str(name or "")) for number, name in pairs)


def _keep_ids(path: Path, numbers: _Column, names: _Column | None, decimal: str | None) -> LabelMap:
    if decimal is None and any(map(could_be_thousands, numbers.spellings)):
        raise InputError(
            f"{path}: the marks in '{numbers.title}' may part thousands or decimals. Save its "
            "class ids as plain whole numbers."
        )
    values = np.array(numbers.values, np.float64)
    spelt: dict[int, str] = {}
    if names:
        records = reversed(list(zip(names.values, names.cells, values, strict=True)))
        ids = {name: (value, cell) for name, cell, value in records if name and np.isfinite(value)}
        if lacking := names.distinct - set(ids):
            raise InputError(f"{path}: '{lacking.pop()}' has no '{numbers.title}'. Give it one.")
        # A record that has only the name takes that name's id.
        values = np.array(
            [ids[n][0] if n else v for n, v in zip(names.values, values, strict=True)]
        )
        spelt = {int(i): names.spellings[cell] for i, cell in sorted(ids.values()) if i > 0}
    return LabelMap(check_ids(path, np.nan_to_num(values), spelt), spelt)
