"""What a ``--split`` asks for, and the ways to divide the labels of one scene or set of images."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.scenes.splits.masks import Split
from capsule_zoo.scenes.splits.spatial import are_scattered, near, training_blocks, training_fields
from capsule_zoo.scenes.splits.stratified import Mask, draw, draw_share, quotas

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
    counts = divider.count_training(parsed, *np.unique(classes, return_counts=True))
    train = usable if parsed.kind == "all" else draw(classes, counts, divider.rng)
    split = Split.without_validation(train, ~train)
    if parsed.kind != "all":
        divider.name_one_sided(split)
    if share:
        split = divider.hold_out(split, share, spatial=False)
        require_validation(split.validation.any())
    return split


def require_validation(has_any: object) -> None:
    """Refuse a ``--validation`` that set nothing aside."""
    if not has_any:
        raise InputError(
            "--validation: nothing can be set aside, as each class needs its one training "
            "example. Leave the option out, or train on more."
        )


@dataclass(frozen=True)
class Divider:
    """Divides the ``usable`` pixels or images, and says what is amiss with the result."""

    spec: str
    labels: NDArray[Any]
    usable: Mask
    names: Mapping[int, str]
    unit: str
    rng: np.random.Generator

    def count_training(
        self, parsed: SplitSpec, ids: NDArray[Any], sizes: NDArray[Any]
    ) -> NDArray[Any]:
        """Return how many of each class train, in a split by class."""
        if parsed.kind == "all":
            return sizes
        if sizes.max() == 1:
            raise self._refuse_no_test(f"each class has only one {self.unit}", "more labels")
        if parsed.kind == "random":
            return quotas(sizes, parsed.amount, 1)
        if (small := sizes <= parsed.amount).any():
            self._tell(
                "that would leave nothing to test, so half is taken for training, of "
                f"{name_classes(ids[small], self.names)}."
            )
        return np.where(small, np.maximum(1, sizes // 2), int(parsed.amount))

    def draw_in_space(self, parsed: SplitSpec, buffer: int) -> Split:
        if parsed.kind == "blocks":
            return self._draw_blocks(parsed.amount, buffer)
        return self._draw_fields(parsed.amount)

    def _draw_blocks(self, share: float, buffer: int) -> Split:
        train = training_blocks(self.labels * self.usable, share, buffer, self.rng)
        cause = f"the labels lie too close together for a buffer of {buffer} pixels"
        advice = f"--buffer {buffer // 3} or --split fields:50%"
        split = self._test_on(~near(train, buffer), train, cause, advice)
        ids, sizes = np.unique(self.labels[self.usable], return_counts=True)
        kept = np.unique(self.labels[train], return_counts=True)[1]
        if (starved := kept < share * sizes / 10).any():
            self._tell(
                "under a tenth of that share is left for training of "
                f"{name_classes(ids[starved], self.names)}, which will lower the accuracy."
            )
        self._tell_sizes(split, share, buffer)
        return split

    def _draw_fields(self, share: float) -> Split:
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
        return Split(split.train & ~held, held, split.test)

    def name_one_sided(self, split: Split) -> None:
        ids, unit = self.labels[self.usable], self.unit
        if len(untrained := np.setdiff1d(ids, self.labels[split.train])):
            classes = name_classes(untrained, self.names)
            self._tell(f"no training {unit} for {classes}, which the model thus never predicts.")
        if not split.test.any():
            self._tell("the test side is empty, so no accuracy is reported.")
        elif len(untested := np.setdiff1d(ids, self.labels[split.test])):
            classes = name_classes(untested, self.names)
            self._tell(f"no test {unit} for {classes}, which the accuracy therefore leaves out.")

    def _test_on(self, rest: Mask, train: Mask, cause: str, advice: str) -> Split:
        if not (rest & self.usable).any():
            raise self._refuse_no_test(cause, advice)
        return Split.without_validation(train, rest & self.usable)

    def _refuse_no_test(self, cause: str, advice: str) -> InputError:
        return InputError(
            f"--split {self.spec}: nothing is left to test on, because {cause}. Use {advice}, "
            "or --split all to train without measuring accuracy."
        )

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


def name_classes(ids: Iterable[Any], names: Mapping[int, str]) -> str:
    """Return "classes 1 (corn), 2" or the like."""
    items = [f"{i} ({names[i]})" if names.get(i) else str(i) for i in map(int, ids)]
    return f"class{'es' * (len(items) > 1)} {', '.join(items)}"
