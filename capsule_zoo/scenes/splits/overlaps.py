"""Where scenes overlap, keeping any ground from being both trained on and tested."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.georeference import find_shared_ground, may_overlap
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.splits.masks import Split
from capsule_zoo.scenes.splits.sheets import Sheet, count_classes
from capsule_zoo.scenes.splits.spatial import near
from capsule_zoo.scenes.splits.stratified import Mask

_LEAST_KEPT = 0.1
# Spectra shorter than this are equal by chance too often to show a copy.
_TELLING_BYTES = 12


def follow_earlier(
    sheet: Sheet, drawn: Split, earlier: Sequence[Sheet], buffer: int, *, by_field: bool
) -> Split:
    """Let ground or a field that an earlier scene shows keep its side; the rest is ``drawn``."""
    trained, tested = (mark_ground(sheet, earlier, side) for side in ("train", "test"))
    if by_field:
        trained |= _mark_fields(sheet, earlier, "train")
        tested |= _mark_fields(sheet, earlier, "test")
    usable = sheet.split.train  # Until a sheet is divided, all that it can use trains.
    train = (drawn.train | trained) & usable & ~near(tested, buffer)
    test = (drawn.test | tested) & usable & ~near(train, buffer)
    return Split.without_validation(train, test)


def join_cut_fields(sheets: Sequence[Sheet]) -> None:
    """Pieces that one scene parted may prove to be one field in a later one. It then trains."""
    changed = True
    while changed:
        changed = False
        for sheet in sheets:
            split = sheet.split
            if (cut := split.test & _mark_fields(sheet, sheets, "train")).any():
                sheet.split = replace(split, train=split.train | cut, test=split.test & ~cut)
                changed = True


def _mark_fields(sheet: Sheet, others: Sequence[Sheet], side: str) -> Mask:
    """Mark the fields that overlap or touch one of their class on that side of another scene."""
    labels, touching = sheet.labels, np.ones((3, 3), bool)
    marked = np.zeros(labels.shape, bool)
    for other in others:
        if other is not sheet and other.count(side) and may_overlap(other.grid, sheet.grid):
            theirs = np.pad(other.labels * getattr(other.split, side), 1)
            for key in other.counts[side]:
                places = np.argwhere(near(theirs == key, 1)) - 1
                met = find_shared_ground(places, other.grid, sheet.grid) & (labels == key)
                marked |= ndimage.binary_propagation(met, touching, labels == key)
    return marked


def mark_ground(sheet: Sheet, others: Sequence[Sheet], side: str) -> Mask:
    """Mark the pixels that share ground with one side of the other scenes."""
    marked = np.zeros(sheet.grid.shape[:2], bool)
    for other in others:
        if other is not sheet and other.count(side) and may_overlap(other.grid, sheet.grid):
            places = np.argwhere(getattr(other.split, side))
            marked |= find_shared_ground(places, other.grid, sheet.grid)
    return marked


def yield_to_test(sheets: Sequence[Sheet], buffer: int) -> None:
    """Leave overlaps to the held-out scenes, but for classes that would then hardly train."""

    def find_clear(sheet: Sheet) -> Mask:
        return sheet.split.train & ~near(mark_ground(sheet, sheets, "test"), buffer)

    training = [sheet for sheet in sheets if sheet.count("train")]
    before, after = Counter[int](), Counter[int]()
    for sheet in training:
        before.update(sheet.counts["train"])
        after.update(count_classes(sheet.labels[find_clear(sheet)]))
    starved = [key for key in before if after[key] < _LEAST_KEPT * before[key]]
    for sheet in training:
        train = find_clear(sheet) | (sheet.split.train & np.isin(sheet.labels, starved))
        if lost := sheet.count("train") - int(train.sum()):
            sheet.split = replace(sheet.split, train=train)
            notice(
                f"{sheet.name}: {lost:,} labelled pixels do not train, as a held-out scene is "
                f"tested on their ground or within {buffer} pixels of it."
            )


def keep_apart(spec: str, sheets: Sequence[Sheet], buffer: int) -> None:
    """Test no pixel whose ground another scene trains on, or that lies within ``buffer`` of it."""
    unplaced = [sheet.name for sheet in sheets if not (sheet.grid.crs and sheet.grid.transform)]
    if unplaced:
        notice(
            f"{list_first(unplaced)}: not on a map, so ground that is shared with another scene "
            "is found only where the spectra are exact copies."
        )
    trained = [_digest(s, s.split.train)[0] for s in sheets] if unplaced else []
    for index, sheet in enumerate(sheets):
        if not sheet.count("test"):
            continue
        split, seen = sheet.split, mark_ground(sheet, sheets, "train")
        if unplaced:
            digests, places = _digest(sheet, sheet.labels > 0)
            copied = np.isin(digests, np.concatenate(trained[:index] + trained[index + 1 :]))
            seen[tuple(places[copied].T)] = True
        if lost := int((split.test & near(seen, buffer)).sum()):
            sheet.split = replace(split, test=split.test & ~near(seen, buffer))
            notice(
                f"{sheet.name}: {lost:,} labelled pixels are not tested, as another scene trains "
                f"on their ground{f' or within {buffer} pixels of it' * bool(buffer)}."
            )
    if not any(sheet.count("test") for sheet in sheets):
        raise InputError(
            f"--split {spec}: nothing is left to test on. Scenes of the same ground need --split "
            "blocks:50% or fields:50%; --split all trains without measuring accuracy."
        )


def _digest(sheet: Sheet, mask: Mask) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a digest and the place of each marked pixel whose spectrum no other of them has."""
    scene, digests = sheet.open(), [np.zeros(0, np.uint64)]
    bands = scene.shape[2]
    factors = np.random.default_rng(0).integers(2**63, size=bands, dtype=np.uint64) * 2 + 1
    for rows in scene.strips(4 << 20):
        if mask[rows].any() and bands * scene.cube.dtype.itemsize >= _TELLING_BYTES:
            spectra = scene.read(rows)[mask[rows]].astype(np.float32, order="C")
            digests.append(spectra.view(np.uint32) @ factors)
    found, firsts, counts = np.unique(
        np.concatenate(digests), return_index=True, return_counts=True
    )
    return found[counts == 1], np.argwhere(mask)[firsts[counts == 1]]
