"""One numbering for the classes of several label files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.labels.classes import Ids, LabelMap, fold_name, sort_key
from capsule_zoo.scenes.scene import Scene

File = tuple[str, LabelMap]
"""A file's name and its classes, with each id that occurs listed once."""


def list_classes(scene: Scene) -> LabelMap:
    """Return the classes of a scene's labels."""
    ids = np.setdiff1d(0 if scene.labels is None else scene.labels, [0]).astype(np.int32)
    return LabelMap(ids, scene.class_names, scene.ids_from_names, scene.class_colours)


def number_alike(files: Sequence[File]) -> tuple[LabelMap, list[dict[int, int]]]:
    """Return the classes of all files together, and for each file the new id of its own ids.

    Ids are kept if they mean the same everywhere. Otherwise classes go by their names.
    """
    own = [(file, found) for file, found in files if not found.ids_from_names]
    names = {key: name for _, found in reversed(own) for key, name in found.names.items()}
    moves = [{key: key for key in (*found.ids.tolist(), *found.names)} for _, found in files]
    last = files[-1][1].names
    if all({*f.ids} <= f.names.keys() and f.names.items() <= last.items() for _, f in files):
        names = last
    elif _are_numbered_apart(own) or len(own) < len(files):
        names = _number_by_name(files)
        ids = {fold_name(name): key for key, name in names.items()}
        moves = [{k: ids[fold_name(n)] for k, n in found.names.items()} for _, found in files]
        if any(old != new for move in moves for old, new in move.items()):
            shown = list_first((f"{key} = {name}" for key, name in sorted(names.items())), 40)
            notice(f"The label files number their classes differently. By name, they are {shown}.")
    pairs = [(found, move) for (_, found), move in zip(files, moves, strict=True)]
    colours = {m[k]: c for found, m in pairs[::-1] for k, c in found.colours.items() if k in m}
    present = np.unique([move[key] for found, move in pairs for key in found.ids.tolist()])
    return LabelMap(present, dict(sorted(names.items())), not own, colours), moves


def renumber(labels: NDArray[Any], moves: Mapping[int, int]) -> Ids:
    """Return the labels with their new ids."""
    old, new = np.array(sorted({0: 0, **moves}.items()), np.int32).T
    return np.asarray(new[np.searchsorted(old, labels)])


def join_labels(first: str, scene: Scene, second: str, added: Scene) -> Scene:
    """Return one scene with the labels that two files gave it. Where both do, the second wins."""
    classes, moves = number_alike([(first, list_classes(scene)), (second, list_classes(added))])
    old, new = map(renumber, (np.asarray(scene.labels), np.asarray(added.labels)), moves)
    if changed := int(((old > 0) & (new > 0) & (old != new)).sum()):
        notice(f"{second}: it changes the class of {changed:,} pixels of the files before it.")
    return replace(give_classes(scene, classes), labels=np.where(new > 0, new, old))


def give_classes(scene: Scene, classes: LabelMap) -> Scene:
    """Return the scene with these classes' names and colours."""
    named = replace(scene, class_names=classes.names, class_colours=classes.colours)
    return replace(named, ids_from_names=classes.ids_from_names)


def _are_numbered_apart(files: Sequence[File]) -> bool:
    """Whether a name has two ids. Without that, an id with two names may be one class or two."""
    clash = None
    for (file, first), (other, second) in combinations(files, 2):
        ours, theirs = (
            {(key, fold_name(found.names[key])) for key in found.ids.tolist() if key in found.names}
            for found in (first, second)
        )
        listed = {(key, fold_name(name)) for key, name in second.names.items()}
        if {name for _, name in ours - listed} & {name for _, name in listed}:
            return True
        for key in {key for key, _ in ours - theirs} & {key for key, _ in theirs - ours}:
            clash = f"'{first.names[key]}' in {file} but '{second.names[key]}' in {other}"
            clash = f"Class {key} is {clash}"
    if clash:
        raise InputError(f"{clash}. Spell one class alike in both, or give two classes two ids.")
    return False


def _number_by_name(files: Sequence[File]) -> dict[int, str]:
    """Give each name its first id of a file's own, if that is free, or else the next one."""
    names, waiting = dict[int, str](), list[str]()
    for file, found in files:
        if bare := sorted(set(found.ids.tolist()) - set(found.names)):
            raise InputError(
                f"{file}: its classes {list_first(bare)} have no names, and the other label files "
                "have no ids, or differing ones, so nothing links them. Give all the same ids."
            )
        for key, name in found.names.items():
            if found.ids_from_names or key in names:
                waiting.append(name)
            elif fold_name(name) not in map(fold_name, names.values()):
                names[key] = name
    for name in sorted(waiting, key=lambda name: sort_key(fold_name(name))):
        if fold_name(name) not in map(fold_name, names.values()):
            names[max(names, default=0) + 1] = name
    return names
