"""Splits that are kept in files: boolean masks, or a training and a test label map."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, atomic_path, user_path
from capsule_zoo.scenes.io.limits import reading, shape_text
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.finding import open_labels, read_split_maps
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask

SIDES = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class Split:
    """Three boolean (rows, cols) masks, no two of which share a pixel."""

    train: Mask
    validation: Mask
    test: Mask

    @classmethod
    def without_validation(cls, train: Mask, test: Mask) -> "Split":
        return cls(train, np.zeros_like(train), test)

    @property
    def known(self) -> Mask:
        """All that steers the training."""
        return self.train | self.validation


def save_split(path: StrPath, split: Split) -> None:
    """Write the masks as an ``.npz`` that ``--split mask:`` reads."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, train=split.train, validation=split.validation, test=split.test)


def read_masks(files: str, scene: Scene, options: ReadOptions) -> tuple[Split, Scene]:
    """Read what follows ``mask:``. Label maps become the labels of the scene that is returned."""
    first, comma, second = files.partition(",")
    if comma and not user_path(files).is_file():
        train = open_labels(_existing(first)).read(scene, options)
        # Both files must number classes that come as names alike.
        known = replace(scene, class_names=train.names or scene.class_names)
        return _from_maps(files, train, open_labels(_existing(second)).read(known, options), scene)
    path = _existing(files)
    split = _stored_masks(path)
    if split is None:
        train_ids, test_ids = read_split_maps(path, scene)
        return _from_maps(files, LabelMap(train_ids, {}), LabelMap(test_ids, {}), scene)
    if split.train.shape != scene.shape[:2]:
        raise InputError(
            f"{path}: its masks are {shape_text(split.train.shape)}, but {scene.source} is "
            f"{shape_text(scene.shape[:2])} (rows x cols). Use a split made for this scene."
        )
    return _checked(split, path), scene


def _existing(name: StrPath) -> Path:
    path = user_path(name)
    if not path.is_file():
        raise InputError(
            f"{path}: there is no such file, so the split cannot be read. Check the path; the "
            "forms are mask:FILE.npz and mask:TRAIN,TEST."
        )
    return path


def _stored_masks(path: Path) -> Split | None:
    """Return the masks of an ``.npz``, or None for any other file, label maps included."""
    with reading(path):
        if not zipfile.is_zipfile(path):
            return None
        with np.load(path, allow_pickle=False) as archive:
            if not {"train", "test"} <= set(archive.files):
                return None
            arrays = {side: archive[side] for side in SIDES if side in archive.files}
    if arrays["train"].dtype.kind in "iuf" and arrays["train"].max(initial=0) > 1:
        return None
    for side, array in arrays.items():
        is_mask = array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all()
        if not is_mask or array.ndim != 2 or array.shape != arrays["train"].shape:
            raise InputError(
                f"{path}: '{side}' is {shape_text(array.shape)} of {array.dtype}, but the masks "
                "must be boolean arrays of one size, rows x cols. Save them that way."
            )
    empty = np.zeros(arrays["train"].shape, bool)
    return Split(*(arrays.get(side, empty).astype(bool) for side in SIDES))


def _from_maps(source: str, train: LabelMap, test: LabelMap, scene: Scene) -> tuple[Split, Scene]:
    split = _checked(Split.without_validation(train.ids > 0, test.ids > 0), source)
    if scene.labels is not None and len(np.unique(train.ids[split.train])) == 1:
        return split, scene  # One value marks places; the classes are the scene's.
    for class_id in train.names.keys() & test.names.keys():
        names = train.names[class_id], test.names[class_id]
        if len({"".join(name.casefold().split()) for name in names}) > 1:
            raise InputError(
                f"{source}: class {class_id} is '{names[0]}' for training but '{names[1]}' for "
                "testing. Number and name the classes alike in both files."
            )
    class_names = (test.names | train.names) or scene.class_names
    scene = replace(scene, class_colours=(test.colours | train.colours) or scene.class_colours)
    labels, made_up = np.maximum(train.ids, test.ids), train.ids_from_names
    return split, replace(scene, labels=labels, class_names=class_names, ids_from_names=made_up)


def _checked(split: Split, source: object) -> Split:
    for first, second in (("train", "test"), ("validation", "test"), ("train", "validation")):
        shared = np.argwhere(getattr(split, first) & getattr(split, second))
        if len(shared):
            raise InputError(
                f"{source}: '{first}' and '{second}' overlap in {len(shared):,} pixels, the first "
                f"at row {shared[0][0]}, column {shared[0][1]}, which would inflate the accuracy. "
                "Put each pixel on one side only."
            )
    return split
