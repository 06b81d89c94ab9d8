"""Dividing labelled pixels or images into training, validation and test sets."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import Split, load_split, read_masks, save_split
from capsule_zoo.scenes.splits.spatial import near, training_blocks, training_fields
from capsule_zoo.scenes.splits.stratified import Mask, draw, draw_share
from capsule_zoo.scenes.windows import bounding_block

__all__ = ["Split", "load_split", "make_split", "parse_split", "save_split", "split_indices"]

EXAMPLES = {
    "random": "random:10%",
    "per-class": "per-class:20",
    "blocks": "blocks:50%",
    "fields": "fields:50%",
    "all": "all",
    "mask": "mask:FILE.npz",
}
SPATIAL = ("blocks", "fields")

Indices = NDArray[np.intp]


class SplitSpec(NamedTuple):
    """A ``--split``: its kind, its share or its count per class, and the files of a mask."""

    kind: str
    amount: float = 0
    files: str = ""


def parse_split(spec: str) -> SplitSpec:
    """Read a ``--split``, or say what is wrong with it."""
    name, _, argument = str(spec).strip().partition(":")
    kind, argument = name.lower().replace("_", "-"), argument.strip()
    if kind not in EXAMPLES:
        raise InputError(f"--split {spec}: unknown kind. {choices(spec, EXAMPLES.values())}")
    if kind in ("random", *SPATIAL):
        share = _percentage(argument)
        if share is None or not 0 < share < 1:
            raise InputError(
                f"--split {spec}: give the training share as a percentage above 0 and below 100, "
                f"as in {EXAMPLES[kind]}. To train on every label, use --split all."
            )
        return SplitSpec(kind, share)
    if kind == "per-class" and re.fullmatch(r"0*[1-9][0-9]{0,8}", argument):
        return SplitSpec(kind, int(argument))
    if kind == ("mask" if argument else "all"):
        return SplitSpec(kind, files=argument)
    raise InputError(f"--split {spec}: write it as in {EXAMPLES[kind]}.")


def _percentage(text: str) -> float | None:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?%", text.strip())
    return float(match[1]) / 100 if match else None


def _validation_share(validation: str | None) -> float:
    share = 0.0 if validation is None else _percentage(str(validation))
    if share is None or share >= 1:
        raise InputError(
            f"--validation {validation}: give a percentage of the training side below 100, as in "
            "--validation 10%."
        )
    return share


def make_split(
    spec: str,
    scene: Scene,
    *,
    seed: int,
    window: int,
    validation: str | None = None,
    buffer: int | None = None,
    options: ReadOptions | None = None,
) -> tuple[Split, Scene]:
    """Split the labelled pixels that have data. Return the split, and the scene with its labels.

    Args:
        spec: As ``--split``. A ``mask:`` of label maps supplies the scene's labels.
        scene: The scene.
        seed: Decides every random choice.
        window: The side of the patch that the model sees, smoothing included.
        validation: The share of the training side to set aside, such as ``10%``.
        buffer: For ``blocks:``, the pixels between the two sides; by default as far as the
            model sees, so that no test pixel lies in a training patch.
        options: How label files of a ``mask:`` are read.
    """
    parsed, held_share = parse_split(spec), _validation_share(validation)
    if buffer is not None and (buffer < 0 or parsed.kind != "blocks"):
        raise InputError(
            f"--buffer {buffer}: it is a number of pixels, 0 or more, and applies to blocks "
            "alone. Leave it out, or use it with --split blocks:50%."
        )
    rng = _generator(seed)
    given = None
    if parsed.kind == "mask":
        given, scene = read_masks(parsed.files, scene, options or ReadOptions())
    labels = _usable_labels(scene)
    if given is not None:
        split = _labelled_part(given, labels, parsed.files)
    else:
        split = _drawn(spec, scene, labels, window // 2 if buffer is None else buffer, rng)
    if held_share and split.validation.any():
        notice(f"{parsed.files}: its own validation pixels are used in place of --validation.")
    elif held_share:
        spatial = parsed.kind in SPATIAL or (given is not None and _is_clumped(split.train))
        held = _held_out(np.where(split.train, labels, 0), held_share, spatial, rng)
        split = Split(split.train & ~held, held, split.test)
    if parsed.kind != "all":
        sides = labels[labels > 0], labels[split.train], labels[split.test]
        _name_one_sided(spec, *sides, scene.class_names, "pixel")
    return split, scene


def split_indices(
    spec: str, labels: NDArray[Any], *, seed: int, validation: str | None = None
) -> tuple[Indices, Indices, Indices]:
    """Return the training, validation and test indices of images with these labels."""
    parsed, held_share, rng = parse_split(spec), _validation_share(validation), _generator(seed)
    if parsed.kind in (*SPATIAL, "mask"):
        raise InputError(
            f"--split {spec}: that divides the pixels of a scene, and these are images. Use "
            "random:80%, per-class:N or all."
        )
    labels = np.asarray(labels)
    classes = labels if labels.ndim == 1 else labels[:, 0]
    side = _stratified(parsed, classes, {}, rng)
    held = np.zeros_like(side)
    if held_share:
        held[side] = draw_share(classes[side], held_share, rng, least=0)
        _require_validation(held)
    if parsed.kind != "all":
        _require_test(spec, ~side, "each class has only one image")
        _name_one_sided(spec, classes, classes[side], classes[~side], {}, "image")
    return np.flatnonzero(side & ~held), np.flatnonzero(held), np.flatnonzero(~side)


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def _usable_labels(scene: Scene) -> NDArray[Any]:
    """Return the labels, with 0 wherever the cube has no data."""
    if scene.labels is None or not (scene.labels > 0).any():
        raise InputError(f"{scene.source}: no pixel is labelled. Pass a label file to --labels.")
    labelled = scene.labels > 0
    usable = labelled.copy()
    for rows in scene.strips():
        if block := bounding_block((rows, slice(0, scene.shape[1])), labelled):
            usable[block][labelled[block]] = scene.valid(scene.read(*block)[labelled[block]])
    if not usable.any():
        raise InputError(
            f"{scene.source}: the cube has no data at any labelled pixel. Check with "
            "`capsule-zoo inspect` that the labels cover it and that its no-data value is right."
        )
    if lost := int(labelled.sum() - usable.sum()):
        gone = np.setdiff1d(scene.labels[labelled], scene.labels[usable])
        whole = f" That is all of {_listed(gone, scene.class_names)}." if len(gone) else ""
        notice(f"{scene.source}: {lost:,} labelled pixels have no data and are left out.{whole}")
    return np.where(usable, scene.labels, 0)


def _labelled_part(given: Split, labels: NDArray[Any], source: str) -> Split:
    labelled = labels > 0
    split = Split(given.train & labelled, given.validation & labelled, given.test & labelled)
    if not split.train.any():
        raise InputError(
            f"{source}: its training side holds no labelled pixel. Check that the split and the "
            "labels belong to the same scene."
        )
    train, test = (int((side & ~labelled).sum()) for side in (given.train, given.test))
    if train or test:
        notice(
            f"{source}: {train:,} training and {test:,} test pixels have no label or no data and "
            "are left out. If the split has labels of its own, pass them to --labels."
        )
    return split


def _drawn(
    spec: str, scene: Scene, labels: NDArray[Any], buffer: int, rng: np.random.Generator
) -> Split:
    parsed, labelled = parse_split(spec), labels > 0
    if parsed.kind == "blocks":
        train = training_blocks(labels, parsed.amount, buffer, rng)
        test = labelled & ~near(train, buffer)
        cause = f"the labels lie too close together for a buffer of {buffer} pixels"
        _require_test(spec, test, cause, f"--buffer {buffer // 3} or --split fields:50%")
        _name_starved(spec, labels, train, parsed.amount, scene.class_names)
    elif parsed.kind == "fields":
        train = training_fields(np.asarray(scene.labels), labelled, parsed.amount, rng)
        test = labelled & ~train
        _require_test(spec, test, "each class is a single field", "--split blocks:50%")
        _require_fields(spec, np.asarray(scene.labels) > 0)
    else:
        train = np.zeros_like(labelled)
        train[labelled] = _stratified(parsed, labels[labelled], scene.class_names, rng)
        test = labelled & ~train
        if parsed.kind != "all":
            _require_test(spec, test, "each class has only one pixel")
    share, unused = train.sum() / labelled.sum(), int((labelled & ~train & ~test).sum())
    if parsed.kind in SPATIAL and (unused or abs(share - parsed.amount) > 0.05):
        rest = f"; {unused:,} lie in the buffer of {buffer} pixels between them" if unused else ""
        notice(
            f"--split {spec}: {train.sum():,} labelled pixels ({share:.0%}) are on the training "
            f"side and {test.sum():,} on the test side{rest}."
        )
    return Split(train, np.zeros_like(train), test)


def _stratified(
    parsed: SplitSpec, labels: NDArray[Any], names: Mapping[int, str], rng: np.random.Generator
) -> Mask:
    if parsed.kind == "all":
        return np.ones(len(labels), bool)
    if parsed.kind == "random":
        return draw_share(labels, parsed.amount, rng)
    ids, sizes = np.unique(labels, return_counts=True)
    count = int(parsed.amount)
    if (small := sizes <= count).any():
        notice(
            f"--split per-class:{count}: that would leave nothing to test, so half is taken for "
            f"training, of {_listed(ids[small], names)}."
        )
    return draw(labels, np.where(small, np.maximum(1, sizes // 2), count), rng)


def _is_clumped(mask: Mask) -> bool:
    """Say whether a mask is made of regions and not of scattered pixels."""
    touching = (mask[1:] & mask[:-1]).sum() + (mask[:, 1:] & mask[:, :-1]).sum()
    return bool(touching > mask.sum())


def _require_fields(spec: str, labelled: Mask) -> None:
    """Points that do not touch would count as different fields, though one field holds several."""
    regions, _ = ndimage.label(labelled, np.ones((3, 3)))
    if 2 * (np.bincount(regions[labelled]) == 1).sum() > labelled.sum():
        raise InputError(
            f"--split {spec}: the labels are scattered points, which do not show which of them "
            "share a field. Use --split blocks:50%, or random:50% if each has a field of its own."
        )


def _held_out(labels: NDArray[Any], share: float, spatial: bool, rng: np.random.Generator) -> Mask:
    """Choose validation pixels from the training side's labels. Every class still trains."""
    held = np.asarray(labels > 0)
    if spatial:
        held &= ~training_blocks(labels, 1 - share, 0, rng)
    else:
        held[labels > 0] = draw_share(labels[labels > 0], share, rng, least=0)
    _require_validation(held)
    return held


def _require_validation(held: Mask) -> None:
    if not held.any():
        raise InputError(
            "--validation: nothing can be set aside, as each class needs its one training "
            "example. Leave the option out, or train on more."
        )


def _require_test(spec: str, test: Mask, cause: str, advice: str = "more labels") -> None:
    if not test.any():
        raise InputError(
            f"--split {spec}: nothing is left to test on, because {cause}. Use {advice}, or "
            "--split all to train without measuring accuracy."
        )


def _name_starved(
    spec: str, labels: NDArray[Any], train: Mask, share: float, names: Mapping[int, str]
) -> None:
    ids, sizes = np.unique(labels[labels > 0], return_counts=True)
    kept = np.unique(labels[train], return_counts=True)[1]
    if (starved := kept < share * sizes / 10).any():
        notice(
            f"--split {spec}: under a tenth of that share is left for training of "
            f"{_listed(ids[starved], names)}, which will lower the accuracy."
        )


def _name_one_sided(
    spec: str,
    labels: NDArray[Any],
    train: NDArray[Any],
    test: NDArray[Any],
    names: Mapping[int, str],
    unit: str,
) -> None:
    ids = np.unique(labels)
    if len(untrained := np.setdiff1d(ids, train)):
        notice(
            f"--split {spec}: no training {unit} for {_listed(untrained, names)}, which the model "
            "therefore never predicts."
        )
    if not len(test):
        notice(f"--split {spec}: the test side is empty, so no accuracy is reported.")
    elif len(untested := np.setdiff1d(ids, test)):
        notice(
            f"--split {spec}: no test {unit} for {_listed(untested, names)}, which the accuracy "
            "therefore leaves out."
        )


def _listed(ids: Iterable[Any], names: Mapping[int, str]) -> str:
    items = [f"{i} ({names[i]})" if names.get(i) else str(i) for i in map(int, ids)]
    return f"class{'es' * (len(items) > 1)} {', '.join(items)}"
