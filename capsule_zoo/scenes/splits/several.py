"""Dividing the labels of several scenes, so that no ground is both trained on and tested."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo._base.errors import InputError, choices, notice, without_notices
from capsule_zoo.scenes.georeference import find_shared_ground, may_overlap
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.splits.masks import Split
from capsule_zoo.scenes.splits.sheets import Sheet, count_classes
from capsule_zoo.scenes.splits.spatial import near
from capsule_zoo.scenes.splits.split import (
    SPATIAL,
    Divider,
    SplitSpec,
    check_buffer,
    parse_split,
    validation_share,
)
from capsule_zoo.scenes.splits.stratified import Mask, draw

_SCENE_ORDERS = 20
_LEAST_KEPT = 0.1
# Spectra shorter than this are equal by chance too often to show a copy.
_TELLING_BYTES = 12


def divide_scenes(
    spec: str,
    sheets: Sequence[Sheet],
    *,
    seed: int,
    window: int,
    validation: str | None = None,
    buffer: int | None = None,
) -> None:
    """Give each sheet, whose labels all have data, its split. See ``make_split``."""
    parsed, share, rng = (
        parse_split(spec),
        validation_share(validation),
        np.random.default_rng(seed),
    )
    check_buffer(buffer, parsed)
    if parsed.kind == "mask":
        raise InputError(
            f"--split {spec}: a mask fits one scene. Use scenes:test=NAME for several."
        )
    if buffer is None:
        buffer = window // 2 if parsed.kind in ("blocks", "scenes") else 0
    found = [count_classes(sheet.labels) for sheet in sheets]
    ids = np.array(sorted(set().union(*found)))
    sizes = np.array([[counts.get(key, 0) for key in ids] for counts in found])
    whole = Divider(spec, ids, ids > 0, sheets[0].grid.class_names, "pixel", rng)
    if parsed.kind in SPATIAL:
        _divide_in_space(whole, parsed, sheets, buffer)
    else:
        quotas = _share_out(whole, parsed, [sheet.name for sheet in sheets], sizes)
        for sheet, own, quota in zip(sheets, sizes, quotas, strict=True):
            labels = sheet.labels
            train = labels > 0
            train[labels > 0] = draw(labels[labels > 0], quota[own > 0], rng)
            sheet.split = Split(train, np.zeros_like(train), (labels > 0) & ~train)
    if parsed.kind == "scenes":
        _yield_to_test(sheets, buffer)
    if parsed.kind != "all":
        _keep_apart(spec, sheets, buffer)
    for sheet in sheets if share else ():
        with suppress(InputError):  # Other scenes may have pixels to spare.
            if sheet.count("train"):
                spatial = parsed.kind in (*SPATIAL, "scenes")
                sheet.split = _focus(whole, sheet).hold_out(sheet.split, share, spatial=spatial)
    if share and not any(sheet.count("validation") for sheet in sheets):
        raise InputError("--validation: no scene has a pixel to spare. Leave the option out.")
    if parsed.kind != "all":
        sides = ([key for s in sheets for key in s.counts[side]] for side in vars(sheets[0].split))
        whole.name_one_sided(Split(*(np.isin(ids, side) for side in sides)))


def _focus(whole: Divider, sheet: Sheet) -> Divider:
    labels = sheet.labels
    return replace(whole, labels=labels, usable=labels > 0)


def _share_out(
    whole: Divider, parsed: SplitSpec, names: Sequence[str], sizes: NDArray[Any]
) -> NDArray[Any]:
    """Return how many of (scenes, classes) pixels train."""
    if parsed.kind == "all":
        return sizes
    if parsed.kind != "scenes":
        totals = whole.count_training(parsed, whole.labels, sizes.sum(axis=0))
        return np.transpose(list(map(whole.rng.multivariate_hypergeometric, sizes.T, totals)))
    held = _find_named(whole.spec, parsed.files, names) if parsed.files else None
    if held is None:
        held = _choose_held_out(sizes, parsed.amount, whole.rng)
    if not sizes[held].any() or not sizes[~held].any():
        raise InputError(
            f"--split {whole.spec}: that leaves no labelled scene to test on, or to learn every "
            "class from. Name those to test on, as in scenes:test=NAME, or use blocks:50%."
        )
    notice(f"--split {whole.spec}: held out: {list_first(np.array(names)[held])}.")
    return np.asarray(sizes * ~held[:, None])


def _find_named(spec: str, listed: str, names: Sequence[str]) -> Mask:
    folded = [name.casefold() for name in names]
    held = np.zeros(len(names), bool)
    for word in listed.split(","):
        spellings = {word.strip().casefold(), re.sub(r"\.\w+$", "", word.strip().casefold())}
        if not spellings & set(folded):
            raise InputError(f"--split {spec}: no scene is called '{word}'. {choices(word, names)}")
        held[folded.index(max(spellings & set(folded), key=len))] = True
    return held


def _choose_held_out(sizes: NDArray[Any], share: float, rng: np.random.Generator) -> Mask:
    """Hold out random scenes so that every class still trains, and as many as can be are tested."""
    labelled = np.flatnonzero(sizes.any(axis=1))
    wanted = max(1, round((1 - share) * len(labelled)))

    def attempt() -> Mask:
        held = np.zeros(len(sizes), bool)
        for index in rng.permutation(labelled):
            held[index] = held.sum() < wanted
            held[index] &= sizes[~held].any(axis=0).all()
        return held

    attempts = (attempt() for _ in range(_SCENE_ORDERS))
    return max(attempts, key=lambda held: sizes[held].any(axis=0).sum())


def _divide_in_space(
    whole: Divider, parsed: SplitSpec, sheets: Sequence[Sheet], buffer: int
) -> None:
    """Split scene by scene. Ground or a field that an earlier scene shows keeps its side."""
    for index, sheet in enumerate(sheets):
        divider = _focus(whole, sheet)
        train, test = divider.usable, np.zeros_like(divider.usable)
        if not train.any():
            continue
        try:
            with without_notices():
                if parsed.kind == "blocks":
                    split = divider.draw_blocks(parsed.amount, buffer)
                else:
                    split = divider.draw_fields(parsed.amount)
            train, test = split.train, split.test
        except InputError as error:
            notice(f"{sheet.name} is not split, and all its labels train. {error}")
        trained, tested = (mark_ground(sheet, sheets[:index], side) for side in ("train", "test"))
        if parsed.kind == "fields":
            trained |= _mark_fields(sheet, sheets[:index], "train")
            tested |= _mark_fields(sheet, sheets[:index], "test")
        train = (train | trained) & divider.usable & ~near(tested, buffer)
        test = (test | tested) & divider.usable & ~near(train, buffer)
        sheet.split = Split(train, np.zeros_like(train), test)
    # Pieces that one scene parted may prove to be one field in a later one. It then trains.
    changed = parsed.kind == "fields"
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


def _yield_to_test(sheets: Sequence[Sheet], buffer: int) -> None:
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


def _keep_apart(spec: str, sheets: Sequence[Sheet], buffer: int) -> None:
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
