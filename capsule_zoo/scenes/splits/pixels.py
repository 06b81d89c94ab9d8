"""Dividing the labelled pixels of one scene or several into training, validation and test sides."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, choices, notice, without_notices
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits import overlaps
from capsule_zoo.scenes.splits.masks import SIDES, Split, read_masks
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.scenes.splits.split import (
    SPATIAL,
    Divider,
    SplitSpec,
    name_classes,
    parse_split,
    require_validation,
    validation_share,
)
from capsule_zoo.scenes.splits.stratified import Mask, draw
from capsule_zoo.scenes.windows import keep_valid

_BUFFERED = ("blocks", "scenes")
_SCENE_ORDERS = 20


def divide_scenes(
    spec: str,
    sheets: Sequence[Sheet],
    *,
    seed: int,
    window: int,
    validation: str | None = None,
    buffer: int | None = None,
    options: ReadOptions | None = None,
) -> None:
    """Give each sheet a split of its labelled pixels that have data.

    Args:
        spec: As ``--split``. A ``mask:`` of label maps supplies the scene's labels.
        seed: Decides every random choice.
        window: The side of the patch that the model sees, smoothing included.
        validation: The share of the training side to set aside, such as ``10%``.
        buffer: For ``blocks:`` and ``scenes:``, the pixels between the two sides; by default as
            far as the model sees, so that no test pixel lies in a training patch.
        options: How label files of a ``mask:`` are read.
    """
    parsed, share = parse_split(spec), validation_share(validation)
    _require_fitting(spec, parsed.kind, sheets, buffer)
    if buffer is None:
        buffer = window // 2 if parsed.kind in _BUFFERED else 0
    if parsed.kind == "mask":
        given, scene = read_masks(parsed.files, sheets[0].open(), options or ReadOptions())
        sheets[0].adopt(scene)
    _train_on_all(sheets)
    ids = np.unique([key for sheet in sheets for key in sheet.counts["train"]])
    rng = np.random.default_rng(seed)
    # Its labels are the classes of all the scenes, each once.
    whole = Divider(spec, ids, ids > 0, sheets[0].grid.class_names, "pixel", rng)
    if parsed.kind == "mask":
        sheets[0].split = _keep_usable(given, sheets[0].split.train, parsed.files)
    elif parsed.kind in SPATIAL:
        _divide_in_space(whole, parsed, sheets, buffer)
    elif parsed.kind != "all":
        _divide_by_class(whole, parsed, sheets)
    if parsed.kind == "scenes":
        overlaps.yield_to_test(sheets, buffer)
    if len(sheets) > 1 and parsed.kind != "all":
        overlaps.keep_apart(spec, sheets, buffer)
    if share:
        _hold_out(whole, parsed, sheets, share)
    if parsed.kind != "all":
        present = ([key for sheet in sheets for key in sheet.counts[side]] for side in SIDES)
        whole.name_one_sided(Split(*(np.isin(ids, keys) for keys in present)))


def _require_fitting(spec: str, kind: str, sheets: Sequence[Sheet], buffer: int | None) -> None:
    if buffer is not None and (buffer < 0 or kind not in _BUFFERED):
        raise InputError(
            f"--buffer {buffer}: it is a number of pixels, 0 or more, and applies to blocks and "
            "scenes alone. Leave it out, or use it with --split blocks:50%."
        )
    if kind == "scenes" and len(sheets) == 1:
        raise InputError(
            f"--split {spec}: that holds out whole scenes, and {sheets[0].grid.source} is one. "
            "Repeat --data for each, or use --split blocks:50%."
        )
    if kind == "mask" and len(sheets) > 1:
        raise InputError(f"--split {spec}: a mask fits one scene. For several, use scenes:70%.")


def _train_on_all(sheets: Sequence[Sheet]) -> None:
    """Put every labelled pixel that has data on the training side. Each split starts from this."""
    sources = list_first(sheet.grid.source for sheet in sheets)
    if not any(sheet.class_ids for sheet in sheets):
        raise InputError(f"{sources}: no pixel is labelled. Pass a label file to --labels.")
    for sheet in (sheet for sheet in sheets if sheet.class_ids):
        usable = _find_usable(sheet.open(), sheet.labels)
        sheet.split = Split.without_validation(usable, np.zeros_like(usable))
    if not any(sheet.count("train") for sheet in sheets):
        raise InputError(
            f"{sources}: the cube has no data at any labelled pixel. Check with "
            "`capsule-zoo inspect` that the labels cover it and that its no-data value is right."
        )


def _find_usable(scene: Scene, labels: NDArray[Any]) -> Mask:
    labelled = labels > 0
    usable = keep_valid(scene, labelled)
    if lost := int(labelled.sum() - usable.sum()):
        gone = np.setdiff1d(labels[labelled], labels[usable])
        whole = f" That is all of {name_classes(gone, scene.class_names)}." if len(gone) else ""
        notice(f"{scene.source}: {lost:,} labelled pixels have no data and are left out.{whole}")
    return usable


def _focus(whole: Divider, sheet: Sheet) -> Divider:
    return replace(whole, labels=sheet.labels, usable=sheet.split.train)


def _keep_usable(given: Split, usable: Mask, source: str) -> Split:
    if not (given.train & usable).any():
        raise InputError(
            f"{source}: its training side holds no labelled pixel. Check that the split and the "
            "labels belong to the same scene."
        )
    train, test = (int((side & ~usable).sum()) for side in (given.train, given.test))
    if train or test:
        notice(
            f"{source}: {train:,} training and {test:,} test pixels have no label or no data and "
            "are left out. If the split has labels of its own, pass them to --labels."
        )
    return Split(given.train & usable, given.validation & usable, given.test & usable)


def _divide_in_space(
    whole: Divider, parsed: SplitSpec, sheets: Sequence[Sheet], buffer: int
) -> None:
    if len(sheets) == 1:
        sheets[0].split = _focus(whole, sheets[0]).draw_in_space(parsed, buffer)
        return
    labelled, by_field = [s for s in sheets if s.count("train")], parsed.kind == "fields"
    for index, sheet in enumerate(labelled):
        try:
            with without_notices():  # What one scene lacks, another may have.
                drawn = _focus(whole, sheet).draw_in_space(parsed, buffer)
        except InputError as error:
            notice(f"{sheet.name} is not split, and all its labels train. {error}")
            drawn = sheet.split
        earlier = labelled[:index]
        sheet.split = overlaps.follow_earlier(sheet, drawn, earlier, buffer, by_field=by_field)
    if by_field:
        overlaps.join_cut_fields(labelled)


def _divide_by_class(whole: Divider, parsed: SplitSpec, sheets: Sequence[Sheet]) -> None:
    """Settle how many of (scenes, classes) pixels train, and draw them."""
    sizes = np.array([[s.counts["train"].get(key, 0) for key in whole.labels] for s in sheets])
    if parsed.kind == "scenes":
        held = _hold_out_scenes(whole, parsed, [sheet.name for sheet in sheets], sizes)
        quotas = sizes * ~held[:, None]
    else:
        totals = whole.count_training(parsed, whole.labels, sizes.sum(axis=0))
        quotas = np.transpose(list(map(whole.rng.multivariate_hypergeometric, sizes.T, totals)))
    for sheet, own, quota in zip(sheets, sizes, quotas, strict=True):
        usable = sheet.split.train
        train = usable.copy()
        train[usable] = draw(sheet.labels[usable], quota[own > 0], whole.rng)
        sheet.split = Split.without_validation(train, usable & ~train)


def _hold_out_scenes(
    whole: Divider, parsed: SplitSpec, names: Sequence[str], sizes: NDArray[Any]
) -> Mask:
    if parsed.files:
        held = _find_named(whole.spec, parsed.files, names)
    else:
        held = _choose_held_out(sizes, parsed.amount, whole.rng)
    if not sizes[held].any() or not sizes[~held].any():
        raise InputError(
            f"--split {whole.spec}: that leaves no labelled scene to test on, or to learn every "
            "class from. Name those to test on, as in scenes:test=NAME, or use blocks:50%."
        )
    notice(f"--split {whole.spec}: held out: {list_first(np.array(names)[held])}.")
    return held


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


def _hold_out(whole: Divider, parsed: SplitSpec, sheets: Sequence[Sheet], share: float) -> None:
    if sheets[0].count("validation"):
        notice(f"{parsed.files}: its own validation pixels are used in place of --validation.")
        return
    for sheet in (sheet for sheet in sheets if sheet.count("train")):
        split, spatial = sheet.split, parsed.kind in (*SPATIAL, "scenes")
        if parsed.kind == "mask":
            spatial = _is_clumped(split.train)
        sheet.split = _focus(whole, sheet).hold_out(split, share, spatial=spatial)
    require_validation(any(sheet.count("validation") for sheet in sheets))


def _is_clumped(mask: Mask) -> bool:
    """Say whether a mask is made of regions and not of scattered pixels."""
    touching = (mask[1:] & mask[:-1]).sum() + (mask[:, 1:] & mask[:, :-1]).sum()
    return bool(touching > mask.sum())
