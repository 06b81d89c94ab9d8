"""The true classes that the user gives, by name or by id, as the ids of a map."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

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
# Ids are taken to be mixed up if exchanging them gains this much of one class's accuracy. Each
# class counts as having so many more samples, so that a few stray ones prove nothing.
_MIXED_UP, _BENEFIT_OF_DOUBT = 0.5, 5


class Truth(NamedTuple):
    """Each record's class id or ``UNFILLED``, every id's name, and whether ids did the matching."""

    ids: Ids
    names: dict[int, str]
    is_by_id: bool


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


def read_point_classes(points: PointFile, classes: ClassMap) -> Truth:
    """Return the class of each point."""
    path, named = points.path, classes.grid.class_names
    key = points.key or find_truth_column(points)
    chosen, partner = find_class_columns(path, points.attributes, key, named, points.decimal)
    cells, spelt = [chosen.spellings.get(cell, "") for cell in chosen.cells], {}
    if partner:
        texts, numbers = (chosen, partner) if chosen.is_text else (partner, chosen)
        for number, cell in zip(numbers.values, texts.cells, strict=True):
            if number is not None and cell in texts.spellings:
                spelt[int(number)] = texts.spellings[cell]
    return _match_classes(path, cells, spelt, classes)


def match_label_map(path: Path, labels: LabelMap, classes: ClassMap) -> Truth:
    """Return the classes of the labelled pixels of polygons or a raster, row by row."""
    ids, places = np.unique(labels.ids[labels.ids > 0], return_inverse=True)
    cells = [labels.names[key] if labels.ids_from_names else str(key) for key in ids.tolist()]
    spelt = {} if labels.ids_from_names else labels.names
    truth = _match_classes(path, cells, spelt, classes)
    return truth._replace(ids=truth.ids[places])


def require_same_numbering(labels: object, result: Mapping[str, Any]) -> None:
    """Refuse labels whose confusion matrix shows that they number the classes otherwise."""
    confusion, classes = np.array(result["confusion"]), result["per_class"]
    shares = confusion / (confusion.sum(axis=1, keepdims=True) + _BENEFIT_OF_DOUBT)
    rows, best = linear_sum_assignment(shares, maximize=True)
    gains = shares[rows, best] - shares.diagonal()
    if gains.sum() > _MIXED_UP:
        own, other = (classes[index]["id"] for index in (gains.argmax(), best[gains.argmax()]))
        named = [f"{c['id']} {c['name']}" for c in classes if c["name"] != class_name(c["id"], {})]
        raise InputError(
            f"{labels}: only ids link its classes to the map's ({list_first(named) or 'unnamed'}), "
            f"and they seem to be numbered otherwise: its {own} lies on the map's {other}. Add the "
            "map's class names to it, or renumber it. If the ids do agree, add --same-ids."
        )


def _match_classes(
    path: Path, cells: Sequence[str], spelt: dict[int, str], classes: ClassMap
) -> Truth:
    """Return the id that each cell means. ``spelt`` has the labels' own names.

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
    for cell in sorted(meant, key=lambda cell: parse_number(meant[cell]) is None):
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
    is_by_id = any(parse_number(text) is not None for text in meant.values())
    return Truth(np.array([meanings[cell] for cell in cells], np.int32), names, is_by_id)
