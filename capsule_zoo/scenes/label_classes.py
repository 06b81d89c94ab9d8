"""Labels as they come out of a file, and turning class names or numbers into ids."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.errors import InputError, choices, notice
from capsule_zoo.scenes.limits import MAX_CLASS_ID, MAX_CLASSES
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.text import parse_number

Ids = NDArray[np.int32]

_CLASS_COLUMN = re.compile(
    r"(class|classe|klasse|clase|label|category|gt|groundtruth|(land)?cover|landuse|lulc|lc"
    r"|crop|species|target|c|mc)(id|code|value|num|number|no|index|name|label|type)?"
)
_NAME_COLUMNS = ("name", "type", "description")
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "#div/0!", "#value!", "#ref!", "#name?"}
_UNLABELLED = {"unlabelled", "unlabeled", "unclassified"}


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Class ids on a grid, with 0 for unlabelled, and the names that are known.

    ``ids_from_names`` is true if the file has only names or colours, so the ids are not its own.
    """

    ids: Ids
    names: dict[int, str] = field(default_factory=dict)
    ids_from_names: bool = False


def plain(name: str) -> str:
    """Return a column's name in lower case, without units in brackets, spaces or punctuation."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name.casefold())


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _in_order(name: str) -> tuple[str, str]:
    """Sort "plot 2" before "plot 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), _folded(name)), name


def require_few_classes(path: Path, count: int) -> None:
    """Refuse what has too many different values to be classes."""
    if count > MAX_CLASSES:
        raise InputError(
            f"{path}: it has {count:,} different values, and the limit is {MAX_CLASSES:,} "
            "classes. Check that these are the labels; --labels-key picks another variable."
        )


def number_names(path: Path, names: Sequence[str], known: Mapping[int, str]) -> dict[str, int]:
    """Give each name an id: its ``known`` one, or else the next, in the order given.

    Names that differ only in letter case or spacing are one class.
    """
    ids = {_folded(name): class_id for class_id, name in known.items()}
    if not any(_folded(name) in ids for name in names):
        ids = {}
    first_new = max(ids.values(), default=0) + 1
    new = list(dict.fromkeys(folded for name in names if (folded := _folded(name)) not in ids))
    require_few_classes(path, len(new))
    ids |= {name: first_new + index for index, name in enumerate(new)}
    numbered = {name: ids[_folded(name)] for name in names}
    if new:
        shown = ", ".join(f"{class_id} = {name}" for name, class_id in list(numbered.items())[:40])
        notice(f"{path}: its classes are numbered {shown}{', ...' * (len(numbered) > 40)}.")
    return numbered


def classes_of_records(
    path: Path, columns: Mapping[str, Sequence[str]], key: str | None, known: Mapping[int, str]
) -> tuple[Ids, dict[int, str]]:
    """Return the class id of each point or polygon (0 if it has none), and the class names.

    ``columns`` are the records' attributes as text. A column of ids takes its names from a
    column of text that pairs with it one to one.
    """
    key = _class_column(path, columns, key)
    cells = _tidied(columns[key])
    values = {cell for cell in set(cells) if _folded(cell) not in _BLANKS | _UNLABELLED}
    require_few_classes(path, len(values))
    if not values:
        raise InputError(f"{path}: '{key}' holds no class. Pick another with --labels-key.")
    names: dict[int, str] = {}
    if _is_numeric(cells):
        numbered = {value: _class_id(path, key, value) for value in values}
    else:
        numbered = number_names(path, sorted(values, key=_in_order), known)
        names = {i: known[i] for i in numbered.values() if i in known}
        names = {
            class_id: names[class_id] if _folded(names.get(class_id, "")) == _folded(name) else name
            for name, class_id in reversed(numbered.items())
        }
    ids = np.array([numbered.get(cell, 0) for cell in cells], np.int32)
    if blank := int((ids == 0).sum()):
        notice(
            f"{path}: {blank} of its {len(ids)} entries have no '{key}', or 0, which means "
            "unlabelled, and are skipped. If 0 is a class, number the classes from 1."
        )
    for other, texts in columns.items():
        describes = _CLASS_COLUMN.fullmatch(plain(other)) or plain(other) in _NAME_COLUMNS
        if not names and describes and not _is_numeric(texts):
            names = _paired_names(ids, texts)
            if not names:
                notice(f"{path}: '{other}' does not pair with the ids in '{key}', so is not used.")
    return ids, dict(sorted(names.items()))


def _tidied(cells: Sequence[str]) -> list[str]:
    tidy = {cell: " ".join(unicodedata.normalize("NFC", cell).split()) for cell in set(cells)}
    return [tidy[cell] for cell in cells]


def _paired_names(ids: Ids, texts: Sequence[str]) -> dict[int, str]:
    """Return each id's name if ids and names pair one to one, or else nothing."""
    pairs = sorted({(i, name) for i, name in zip(ids.tolist(), _tidied(texts), strict=True) if i})
    pairs = [(i, name) for i, name in pairs if name]
    folded = {(i, _folded(name)) for i, name in pairs}
    is_paired = len(folded) == len(dict(folded)) == len({name for _, name in folded})
    return dict(reversed(pairs)) if is_paired else {}


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = (cell for cell in set(cells) if _folded(cell) not in _BLANKS | _UNLABELLED)
    return all(parse_number(cell) is not None for cell in filled)


def _class_id(path: Path, key: str, text: str) -> int:
    value = parse_number(text) or 0.0
    if not value.is_integer() or not -1 <= value <= MAX_CLASS_ID:
        raise InputError(
            f"{path}: '{key}' holds {text}, but a class id is a whole number from 1 to "
            f"{MAX_CLASS_ID:,}. Correct it, or pick another column with --labels-key."
        )
    return max(0, int(value))


def _class_column(path: Path, columns: Mapping[str, Sequence[str]], key: str | None) -> str:
    if key is not None:
        found = [key] if key in columns else [n for n in columns if plain(n) == plain(key)]
        if len(found) != 1:
            raise InputError(f"{path}: it has no '{key}' (--labels-key). {choices(key, columns)}")
        return found[0]
    if not columns:
        raise InputError(f"{path}: it has places but no classes. Add a column called 'class'.")
    likely = [name for name in columns if _CLASS_COLUMN.fullmatch(plain(name))]
    if not likely and len(columns) == 1:
        likely = list(columns)
        notice(f"{path}: the classes are taken from '{likely[0]}'.")
    numeric = [name for name in likely if _is_numeric(columns[name])]
    if len(likely) == 2 and len(numeric) == 1:
        spellings = set(zip(*(columns[name] for name in likely), strict=True))
        pairs = {(_folded(first), _folded(second)) for first, second in spellings}
        if len(pairs) == len(dict(pairs)) == len({second for _, second in pairs}):
            return numeric[0]
    if len(likely) != 1:
        options = likely or list(columns)
        raise InputError(
            f"{path}: the classes could be in any of {', '.join(options[:30])}. Choose one, for "
            f"example --labels-key '{options[0]}'."
        )
    return likely[0]


class Canvas:
    """A label map that is being painted. A pixel claimed by two classes ends up unlabelled."""

    _DISPUTED = -1

    def __init__(self, scene: Scene) -> None:
        self.ids = np.zeros(scene.shape[:2], np.int32)

    def paint(self, rows: NDArray[np.intp], cols: NDArray[np.intp], class_id: int) -> None:
        """Claim some pixels for a class."""
        before = self.ids[rows, cols]
        free = (before == 0) | (before == class_id)
        self.ids[rows, cols] = np.where(free, class_id, self._DISPUTED)

    def finish(self, path: Path, names: dict[int, str]) -> LabelMap:
        """Report the disputed pixels and return the map."""
        disputed = np.argwhere(self.ids == self._DISPUTED)
        if len(disputed):
            notice(
                f"{path}: {len(disputed)} pixels are claimed by more than one class and are left "
                f"unlabelled; the first is at row {disputed[0][0]}, column {disputed[0][1]}."
            )
        if not (self.ids > 0).any():
            raise InputError(
                f"{path}: it labels no pixel of the scene. Check that the two cover the same "
                "place; --labels-crs names the labels' coordinate system."
            )
        return LabelMap(self.ids.clip(min=0), names)
