"""Dividing labelled pixels or images into training, validation and test sets."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import Split, read_masks
from capsule_zoo.scenes.splits.spatial import are_scattered, near, training_blocks, training_fields
from capsule_zoo.scenes.splits.stratified import Mask, draw, draw_share, quotas
from capsule_zoo.scenes.windows import bounding_block

EXAMPLES = {
    "random": "random:10%",
    "per-class": "per-class:20",
    "blocks": "blocks:50%",
    "fields": "fields:50%",
    "scenes": "scenes:70%",
    "all": "all",
    "mask": "mask:FILE.npz",
}
SPATIAL = ("blocks", "fields")


class SplitSpec(NamedTuple):
    """A ``--split``: its kind, its share or its count per class, and any files or test scenes."""

    kind: str
    amount: float = 0
    files: str = ""


def parse_split(spec: str) -> SplitSpec:
    """Read a ``--split``, or say what is wrong with it."""
    name, _, argument = str(spec).strip().partition(":")
    kind, argument = name.lower().replace("_", "-"), argument.strip()
    if kind not in EXAMPLES:
        raise InputError(f"--split {spec}: unknown kind. {choices(spec, EXAMPLES.values())}")
    if kind == "scenes" and (named := re.fullmatch(r"(?i)test *= *(.+)", argument)):
        return SplitSpec(kind, files=named[1])
    if kind in ("random", "scenes", *SPATIAL):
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


def validation_share(validation: str | None) -> float:
    share = 0.0 if validation is None else _percentage(str(validation))
    if share is None or share >= 1:
        raise InputError(
            f"--validation {validation}: give a percentage of the training side below 100, as in "
            "--validation 10%."
        )
    return share


def check_buffer(buffer: int | None, parsed: SplitSpec) -> None:
    """Refuse a ``--buffer`` that this split cannot use."""
    if buffer is not None and (buffer < 0 or parsed.kind not in ("blocks", "scenes")):
        raise InputError(
            f"--buffer {buffer}: it is a number of pixels, 0 or more, and applies to blocks and "
            "scenes alone. Leave it out, or use it with --split blocks:50%."
        )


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
    parsed, share = parse_split(spec), validation_share(validation)
    check_buffer(buffer, parsed)
    if parsed.kind == "scenes":
        raise InputError(
            f"--split {spec}: that holds out whole scenes, and {scene.source} is one. Repeat "
            "--data for each, or use --split blocks:50%."
        )
    given = None
    if parsed.kind == "mask":
        given, scene = read_masks(parsed.files, scene, options or ReadOptions())
    usable, labels, rng = find_usable(scene), np.asarray(scene.labels), np.random.default_rng(seed)
    divider = Divider(spec, labels, usable, scene.class_names, "pixel", rng)
    if given is not None:
        split = _keep_usable(given, usable, parsed.files)
    elif parsed.kind == "blocks":
        split = divider.draw_blocks(parsed.amount, window // 2 if buffer is None else buffer)
    elif parsed.kind == "fields":
        split = divider.draw_fields(parsed.amount)
    else:
        split = divider.draw_by_class(parsed)
    if share and split.validation.any():
        notice(f"{parsed.files}: its own validation pixels are used in place of --validation.")
    elif share:
        spatial = parsed.kind in SPATIAL or (given is not None and _is_clumped(split.train))
        split = divider.hold_out(split, share, spatial=spatial)
    if parsed.kind != "all":
        divider.name_one_sided(split)
    return split, scene


def split_images(spec: str, labels: NDArray[Any], *, seed: int, validation: str | None) -> Split:
    """Split images with these labels. One with several objects goes by its first."""
    parsed, share = parse_split(spec), validation_share(validation)
    if parsed.kind in (*SPATIAL, "mask", "scenes"):
        raise InputError(
            f"--split {spec}: that divides the pixels of a scene, and these are images. Use "
            "random:80%, per-class:N or all."
        )
    classes, usable = labels if labels.ndim == 1 else labels[:, 0], np.ones(len(labels), bool)
    divider = Divider(spec, classes, usable, {}, "image", np.random.default_rng(seed))
    split = divider.draw_by_class(parsed)
    if parsed.kind != "all":
        divider.name_one_sided(split)
    return divider.hold_out(split, share, spatial=False) if share else split


@dataclass(frozen=True)
class Divider:
    """Divides the ``usable`` pixels or images, and says what is amiss with the result."""

    spec: str
    labels: NDArray[Any]
    usable: Mask
    names: Mapping[int, str]
    unit: str
    rng: np.random.Generator

    def draw_by_class(self, parsed: SplitSpec) -> Split:
        labels, train = self.labels[self.usable], self.usable.copy()
        if parsed.kind == "all":
            return Split(train, np.zeros_like(train), np.zeros_like(train))
        counts = self.count_training(parsed, *np.unique(labels, return_counts=True))
        train[self.usable] = draw(labels, counts, self.rng)
        return self._test_on(~train, train, f"each class has only one {self.unit}", "more labels")

    def count_training(
        self, parsed: SplitSpec, ids: NDArray[Any], sizes: NDArray[Any]
    ) -> NDArray[Any]:
        """Return how many of each class train, in a split by class."""
        if parsed.kind == "random":
            return quotas(sizes, parsed.amount, 1)
        if (small := sizes <= parsed.amount).any():
            self._tell(
                "that would leave nothing to test, so half is taken for training, of "
                f"{_list_classes(ids[small], self.names)}."
            )
        return np.where(small, np.maximum(1, sizes // 2), int(parsed.amount))

    def draw_blocks(self, share: float, buffer: int) -> Split:
        train = training_blocks(self.labels * self.usable, share, buffer, self.rng)
        cause = f"the labels lie too close together for a buffer of {buffer} pixels"
        advice = f"--buffer {buffer // 3} or --split fields:50%"
        split = self._test_on(~near(train, buffer), train, cause, advice)
        ids, sizes = np.unique(self.labels[self.usable], return_counts=True)
        kept = np.unique(self.labels[train], return_counts=True)[1]
        if (starved := kept < share * sizes / 10).any():
            self._tell(
                "under a tenth of that share is left for training of "
                f"{_list_classes(ids[starved], self.names)}, which will lower the accuracy."
            )
        self._tell_sizes(split, share, buffer)
        return split

    def draw_fields(self, share: float) -> Split:
        train = training_fields(self.labels, self.usable, share, self.rng)
        split = self._test_on(~train, train, "each class is a single field", "--split blocks:50%")
        # Points that do not touch would count as different fields, though one field holds several.
        if are_scattered(self.labels):
            raise InputError(
                f"--split {self.spec}: the labels are scattered points, which do not show which of "
                "them share a field. Use --split blocks:50%, or random:50% if each has its own."
            )
        self._tell_sizes(split, share)
        return split

    def hold_out(self, split: Split, share: float, *, spatial: bool) -> Split:
        """Take the validation side from the training one. Every class still trains."""
        held = split.train.copy()
        if spatial:
            held &= ~training_blocks(self.labels * split.train, 1 - share, 0, self.rng)
        else:
            held[split.train] = draw_share(self.labels[split.train], share, self.rng, least=0)
        if not held.any():
            raise InputError(
                "--validation: nothing can be set aside, as each class needs its one training "
                "example. Leave the option out, or train on more."
            )
        return Split(split.train & ~held, held, split.test)

    def name_one_sided(self, split: Split) -> None:
        ids, unit = self.labels[self.usable], self.unit
        if len(untrained := np.setdiff1d(ids, self.labels[split.train])):
            classes = _list_classes(untrained, self.names)
            self._tell(f"no training {unit} for {classes}, which the model thus never predicts.")
        if not split.test.any():
            self._tell("the test side is empty, so no accuracy is reported.")
        elif len(untested := np.setdiff1d(ids, self.labels[split.test])):
            classes = _list_classes(untested, self.names)
            self._tell(f"no test {unit} for {classes}, which the accuracy therefore leaves out.")

    def _test_on(self, rest: Mask, train: Mask, cause: str, advice: str) -> Split:
        if not (rest & self.usable).any():
            raise InputError(
                f"--split {self.spec}: nothing is left to test on, because {cause}. Use {advice}, "
                "or --split all to train without measuring accuracy."
            )
        return Split(train, np.zeros_like(train), rest & self.usable)

    def _tell_sizes(self, split: Split, asked: float, buffer: int = 0) -> None:
        train, test, total = split.train.sum(), split.test.sum(), self.usable.sum()
        unused = total - train - test
        rest = f"; {unused:,} lie in the buffer of {buffer} pixels between them" if unused else ""
        if unused or abs(train / total - asked) > 0.05:
            self._tell(
                f"{train:,} labelled pixels ({train / total:.0%}) are on the training side and "
                f"{test:,} on the test side{rest}."
            )

    def _tell(self, message: str) -> None:
        notice(f"--split {self.spec}: {message}")


def find_usable(scene: Scene, *, may_be_none: bool = False) -> Mask:
    """Mark the labelled pixels at which the cube has data."""
    if scene.labels is None or not (scene.labels > 0).any():
        raise InputError(f"{scene.source}: no pixel is labelled. Pass a label file to --labels.")
    labelled = scene.labels > 0
    usable = labelled.copy()
    for rows in scene.strips():
        if block := bounding_block((rows, slice(0, scene.shape[1])), labelled):
            usable[block][labelled[block]] = scene.valid(scene.read(*block)[labelled[block]])
    if not (usable.any() or may_be_none):
        raise InputError(
            f"{scene.source}: the cube has no data at any labelled pixel. Check with "
            "`capsule-zoo inspect` that the labels cover it and that its no-data value is right."
        )
    if lost := int(labelled.sum() - usable.sum()):
        gone = np.setdiff1d(scene.labels[labelled], scene.labels[usable])
        whole = f" That is all of {_list_classes(gone, scene.class_names)}." if len(gone) else ""
        notice(f"{scene.source}: {lost:,} labelled pixels have no data and are left out.{whole}")
    return usable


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


def _is_clumped(mask: Mask) -> bool:
    """Say whether a mask is made of regions and not of scattered pixels."""
    touching = (mask[1:] & mask[:-1]).sum() + (mask[:, 1:] & mask[:, :-1]).sum()
    return bool(touching > mask.sum())


def _list_classes(ids: Iterable[Any], names: Mapping[int, str]) -> str:
    items = [f"{i} ({names[i]})" if names.get(i) else str(i) for i in map(int, ids)]
    return f"class{'es' * (len(items) > 1)} {', '.join(items)}"
