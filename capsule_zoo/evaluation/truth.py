"""The true classes that the user gives, by name or by id, as the ids of a map."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo._base.text import class_name
from capsule_zoo.evaluation.class_map import ClassMap, Ids
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.labels.classes import UNFILLED, LabelMap, find_class_id, fold_name
from capsule_zoo.scenes.labels.columns import find_class_columns, list_designs, simplify_title
from capsule_zoo.scenes.labels.points import PointFile

# Beside such a column, one that is called "class" is the map's.
_TRUTH = r"(ref|reference|true|truth|groundtruth|observed|actual)(class|label|id|code|value)?"


def find_truth_column(points: PointFile) -> str | None:
    """Return the column of another tool's sample that is called the truth, and is no serial."""
    if any(list_designs(points.attributes)):
        return None
    for title, cells in points.attributes.items():
        is_varied = 1 < len(set(cells)) <= len(cells) / 2
        if is_varied and re.fullmatch(_TRUTH, simplify_title(title)):
            notice(f"{points.path}: '{title}' is taken as the truth; --labels-key changes that.")
            return title
    return None


def read_point_classes(points: PointFile, classes: ClassMap) -> tuple[Ids, dict[int, str]]:
    """Return the id of each record's class, or ``UNFILLED``, and the name of every id."""
    path, named = points.path, classes.grid.class_names
    key = points.key or find_truth_column(points)
    chosen, partner = find_class_columns(path, points.attributes, key, named, points.decimal)
    cells, spelt = [chosen.spellings.get(cell, "") for cell in chosen.cells], {}
    if partner:
        texts, numbers = (chosen, partner) if chosen.is_text else (partner, chosen)
        for number, cell in zip(numbers.values, texts.cells, strict=True):
            if number is not None and cell in texts.spellings:
                spelt[int(number)] = texts.spellings[cell]
    meanings, names = _match_classes(path, dict.fromkeys(cells), spelt, classes)
    return np.array([meanings[cell] for cell in cells], np.int32), names


def match_label_map(path: Path, labels: LabelMap, classes: ClassMap) -> tuple[Ids, dict[int, str]]:
    """Return the same for the labelled pixels of polygons or a raster, row by row."""
    ids, places = np.unique(labels.ids[labels.ids > 0], return_inverse=True)
    cells = [labels.names[key] if labels.ids_from_names else str(key) for key in ids.tolist()]
    spelt = {} if labels.ids_from_names else labels.names
    meanings, names = _match_classes(path, cells, spelt, classes)
    return np.array([meanings[cell] for cell in cells], np.int32)[places], names


def _match_classes(
    path: Path, cells: Collection[str], spelt: dict[int, str], classes: ClassMap
) -> tuple[dict[str, int], dict[int, str]]:
    """Return the id that each cell means, and all names. ``spelt`` has the labels' own names.

    Labels with both ids and names are matched by name if the map shares any, and else by id.
    """
    names = classes.names
    known = {fold_name(name) for key, name in names.items() if name != class_name(key, {})}
    if known & set(map(fold_name, spelt.values())):
        by_number: dict[float | None, str] = {float(key): name for key, name in spelt.items()}
        meant = {cell: by_number.get(parse_number(cell), cell) for cell in cells}
    else:
        by_name = {fold_name(name): str(key) for key, name in spelt.items()}
        meant = {cell: by_name.get(fold_name(cell), cell) for cell in cells}
        names |= {key: name for key, name in spelt.items() if not known or key not in names}
    meanings = {}
    # Ids go first, so that none of them is given to a new name.
    for cell in sorted(cells, key=lambda cell: parse_number(meant[cell]) is None):
        meanings[cell] = find_class_id(path, meant[cell], names)
    found = set(meanings.values()) - {UNFILLED}
    lacking = list_first(names[key] for key in sorted(found - set(classes.names)))
    if lacking and found.isdisjoint(classes.names):
        listed = list_first(f"{key} {name}" for key, name in classes.names.items())
        raise InputError(
            f"{path}: none of its classes ({lacking}) is one of the map's ({listed}). Use the "
            "map's ids or names, or add a column with each class's id."
        )
    if lacking:
        notice(f"{path}: the map has no class for {lacking}. Such ground counts as its errors.")
    return meanings, names
