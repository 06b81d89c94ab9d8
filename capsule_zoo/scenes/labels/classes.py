"""Labels as they come out of a file, and the ids that their classes get."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo._base.text import class_name
from capsule_zoo.scenes.io.limits import MAX_CLASSES, list_first
from capsule_zoo.scenes.scene import Colour

Ids = NDArray[np.int32]

UNFILLED = -1
_MISSPELT = 0.8
_MAX_CLASS_ID = 2**31 - 1
_BACKGROUND = (
    r"(un|no[nt]?.?|nicht |sin )([ck]las|label|known|defin|assign|specif|dat[ao]|value)|background"
    r"|(none|bg|mask(ed)?|null|empty|ignored?|void|fill|(class.?)?0|-?)$"
)
_TYPE_MAXIMA = (2**8 - 1, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


class NoOverlapError(InputError):
    """The labels lie somewhere else than the scene."""


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Class ids, one for each pixel or record, with 0 for unlabelled, and their known names.

    ``ids_from_names`` is true if the file has only names or colours, so the ids are not its own.
    """

    ids: Ids
    names: dict[int, str] = field(default_factory=dict)
    ids_from_names: bool = False
    colours: dict[int, Colour] = field(default_factory=dict)


def fold_name(name: str) -> str:
    """Return what is left of a name when letter case and spacing are set aside."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def sort_key(name: str) -> tuple[str, str]:
    """Sort alphabetically, with "plot 2" before "plot 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), fold_name(name)), name


def is_background(name: str) -> bool:
    """Say whether the name of id 0 is one such as "Unclassified" or "No data", and no class."""
    return bool(re.match(_BACKGROUND, fold_name(name)))


def is_undecided(answer: str) -> bool:
    """Say whether this is what people type at a point whose class they cannot tell."""
    return bool(re.fullmatch(r"\W*|unknown|unsure|unclear|uncertain", fold_name(answer)))


def find_class_id(path: Path, cell: str, names: dict[int, str]) -> int:
    """Return the id of a typed name or number. A class that is new is added to ``names``."""
    text, number = fold_name(cell), parse_number(cell)
    if is_undecided(cell):
        return UNFILLED
    spellings = {key: (fold_name(name), fold_name(f"{key} {name}")) for key, name in names.items()}
    matches = [key for key, forms in spellings.items() if text in forms]
    if len(matches) > 1:
        raise InputError(f"{path}: the map's ids {matches} are all '{cell}'. Give the id instead.")
    if matches:
        return matches[0]
    if number is None:
        _refuse_misspelling(path, cell, names.values())
        number = float(max(names) + 1)
        names[int(number)] = cell
    elif number <= 0 and number not in names:
        return UNFILLED
    if not number.is_integer() or number > _MAX_CLASS_ID:
        raise InputError(f"{path}: '{cell}' is neither a class's id nor a name. Correct it.")
    names.setdefault(int(number), class_name(int(number), {}))
    return int(number)


def _refuse_misspelling(path: Path, cell: str, names: Iterable[str]) -> None:
    digits = re.findall(r"\d+", cell)
    rivals = {fold_name(name): name for name in names if re.findall(r"\d+", name) == digits}
    for nearest in difflib.get_close_matches(fold_name(cell), rivals, 1, _MISSPELT):
        raise InputError(
            f"{path}: '{cell}' may be a misspelling of '{rivals[nearest]}'. Correct it or, if it "
            "is a class that the map lacks, give it a new number or a name less like that one."
        )


def number_names(
    path: Path, records: Sequence[str], names: Sequence[str], known: Mapping[int, str]
) -> LabelMap:
    """Give each of ``names`` in turn its ``known`` id or the next one, and any other record 0."""
    if not set(map(fold_name, known.values())) & set(map(fold_name, names)):
        known = {}
    _require_few_classes(path, len(set(map(fold_name, names))))
    spellings = dict(known)
    folded = {fold_name(name): class_id for class_id, name in known.items()}
    ids = {}
    for name in names:
        ids[name] = folded.setdefault(fold_name(name), max(spellings, default=0) + 1)
        spellings.setdefault(ids[name], name)
    used = {class_id: spellings[class_id] for class_id in sorted(set(ids.values()))}
    if len(spellings) > len(known):
        shown = list_first((f"{class_id} = {name}" for class_id, name in used.items()), 40)
        notice(f"{path}: its classes are numbered {shown}.")
    return LabelMap(np.array([ids.get(name, 0) for name in records], np.int32), used, True)


def check_ids(path: Path, values: NDArray[Any], names: Mapping[int, str]) -> Ids:
    """Return numbers as class ids, with 0 for a background such as -9999 or 32767."""
    found = np.unique(values).astype(np.float64).tolist()
    backgrounds = _find_backgrounds(path, found, names)
    for value in found:
        if value in backgrounds:
            notice(f"{path}: the value {value:.10g} is taken to mean unlabelled.")
        elif not value.is_integer() or not 0 <= value <= _MAX_CLASS_ID:
            raise InputError(
                f"{path}: it holds {value:.10g}, but a class id is a whole number from 1 to "
                f"{_MAX_CLASS_ID:,}, with 0 for unlabelled. Correct it (labels are resampled by "
                "nearest neighbour), or pick other labels with --labels-key."
            )
    _require_few_classes(path, len(set(found) - {0, *backgrounds}))
    return np.where(np.isin(values, backgrounds), 0, values).astype(np.int32, order="C")


def _find_backgrounds(path: Path, found: list[float], names: Mapping[int, str]) -> list[float]:
    negative = [value for value in found if value < 0 and value.is_integer()]
    backgrounds = [value for value in negative if len(negative) == 1 or value <= -999]
    ids = [value for value in found if value > 0]
    while len(ids) > 1 and ids[-1] in (*_TYPE_MAXIMA, 999, 9999, 99999) and ids[-1] not in names:
        stands_apart = ids[-2] <= (100 if ids[-1] == 255 else ids[-1] / 3)
        if stands_apart and ids[-1] in _TYPE_MAXIMA:
            backgrounds.append(ids.pop())
            continue
        # A grey picture spreads its classes evenly up to white.
        is_spread = np.ptp(np.diff([0, *ids])) <= 1
        if not stands_apart and (found[0] <= 0 or is_spread):
            break
        raise InputError(
            f"{path}: {ids[-1]:.0f} may be a class or the background. For a background, use 0 or "
            "declare it as no-data; for a class, name it or give it another number."
        )
    return backgrounds


def _require_few_classes(path: Path, count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{path}: it has too many different values: the limit is {MAX_CLASSES:,} classes. "
            "Check that these are the labels; --labels-key picks another variable."
        )


def drop_disputed(path: Path, classes: LabelMap, lowest: Ids, highest: Ids) -> LabelMap:
    """Return the map, given the lowest and the highest class that claim each pixel."""
    disputed = np.argwhere(lowest != highest)
    if len(disputed):
        notice(
            f"{path}: {len(disputed)} pixels are claimed by more than one class and are left "
            f"unlabelled; the first is at row {disputed[0][0]}, column {disputed[0][1]}."
        )
    ids = np.where(lowest == highest, highest, 0)
    require_overlap(path, ids.any())
    return replace(classes, ids=ids)


def require_overlap(path: Path, overlaps: object) -> None:
    """Refuse labels that miss the scene."""
    if not overlaps:
        raise NoOverlapError(
            f"{path}: its labels do not overlap the scene. Check that the two cover the same "
            "place; --labels-crs names the labels' coordinate system."
        )
