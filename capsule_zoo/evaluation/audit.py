"""How far a scene's test accuracy can be trusted: baselines, and nearness to training pixels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo.evaluation.baselines import Baselines, nearest_labels
from capsule_zoo.evaluation.metrics import Score, add_scores, score
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import Split
from capsule_zoo.scenes.splits.spatial import are_scattered
from capsule_zoo.scenes.splits.split import parse_split

# Above this share of test pixels inside training patches, the result is about known places.
MOSTLY = 0.5
# Position alone scores above this only where the two sides are interleaved.
TELLING = 0.9
# A difference in accuracy below this is not called a lead.
MARGIN = 0.01
_DOUBLINGS = 32


def audit(
    scene: Scene,
    split: Split,
    predicted: NDArray[Any],
    *,
    window: int,
    inductive: bool,
    split_spec: str,
    seed: int,
) -> dict[str, Any]:
    """Return ``baselines`` and ``leakage`` for a run's metrics; nothing without test pixels.

    Validation pixels count as training pixels here, since they steered the training.

    Args:
        scene: The scene, with its labels.
        split: The run's split.
        predicted: The network's class ids, (rows, cols). Only test pixels are looked at.
        window: The side of the patch that the model sees, smoothing included.
        inductive: Whether the run learnt from no spectra but those of its training patches.
        split_spec: The run's ``--split``, for the advice; empty if other labels are scored.
        seed: Decides the sample that the baselines use on a large scene.
    """
    if scene.labels is None or not split.test.any():
        return {}
    auditor = Auditor(window, Baselines(int(split.known.sum()), int(split.test.sum()), seed))
    auditor.add(scene, split, predicted)
    return auditor.conclude(scene.class_names, inductive, split_spec)


class Auditor:
    """Gathers the audit scene by scene."""

    def __init__(self, window: int, baselines: Baselines) -> None:
        self.window, self.baselines = window, baselines
        self.tested = self.inside = self.overlapping = 0
        self.scenes, self.has_fields = 0, False
        self.by_network: list[Score] = []  # For each tested scene,
        self.by_position: list[Score] = []  # and for those of them that also train.
        # At distances up to 1, 2, 4 and so on: the test pixels, and how many each of the two got.
        self.by_distance = np.zeros((_DOUBLINGS, 3))

    def add(self, scene: Scene, split: Split, predicted: NDArray[Any]) -> None:
        """Take in one scene, with its labels."""
        labels, known, test = np.asarray(scene.labels), split.known, split.test
        truth = labels[test]
        self.baselines.add(scene, labels, known, test)
        self.scenes += 1
        self.tested += len(truth)
        if test.any():
            self.by_network.append(score(truth, predicted[test]))
        if not (test.any() and known.any()):
            return
        copied = nearest_labels(labels, known, test)
        self.by_position.append(score(truth, copied, scene.class_names))
        self.has_fields |= not are_scattered(labels)
        distance = ndimage.distance_transform_cdt(~known, "chessboard")[test]
        self.inside += int((distance <= self.window // 2).sum())
        self.overlapping += int((distance < self.window).sum())
        bins = np.ceil(np.log2(distance)).astype(int)
        for column, hits in enumerate((None, predicted[test] == truth, copied == truth)):
            self.by_distance[:, column] += np.bincount(bins, hits, _DOUBLINGS)

    def conclude(
        self, class_names: Mapping[int, str], inductive: bool, split_spec: str
    ) -> dict[str, Any]:
        """Return what ``audit`` does."""
        baselines = self.baselines.score(class_names)
        if len(self.by_position) == len(self.by_network):
            baselines = {"position_only": add_scores(self.by_position), **baselines}
        inside, overlapping = self.inside / self.tested, self.overlapping / self.tested
        if self.scenes > 1:
            verdict = self._judge_scenes(inside)
        else:
            scores = baselines | {"network": self.by_network[0]}
            accuracies = {name: result["overall_accuracy"] for name, result in scores.items()}
            kind = parse_split(split_spec).kind if split_spec else None
            facts = _describe_result(inside, overlapping, accuracies, kind)
            advice = _advise(inside, overlapping, kind, self.window, has_fields=self.has_fields)
            verdict = f"{facts}; {advice}."
        leakage = {
            "window": self.window,
            "test_pixels_near_training": inside,
            "test_patches_overlapping_training": overlapping,
            "accuracy_by_distance": list(self._list_distances()),
            "preprocessing_saw_unlabelled_pixels": not inductive and bool(self.by_position),
            "verdict": verdict,
        }
        return {"baselines": baselines, "leakage": leakage}

    def _list_distances(self) -> Iterator[dict[str, Any]]:
        for power, (count, network, position) in enumerate(self.by_distance.tolist()):
            if count:
                span = {"from": 2**power // 2 + 1, "to": 2**power, "samples": int(count)}
                yield span | {"network": network / count, "position_only": position / count}

    def _judge_scenes(self, inside: float) -> str:
        accuracies = [result["overall_accuracy"] for result in self.by_network]
        if self.by_position:
            return (
                f"Of the {len(accuracies)} tested scenes, {len(self.by_position)} also train, and "
                f"{_share(inside).lower()} of the test pixels lie inside a training patch. So this "
                "does not measure mapping a new scene; for that, try --split scenes:70%."
            )
        verdict = "No test scene took any part in training, so this estimates"
        if len(accuracies) == 1:
            return f"{verdict} a new scene like the tested one. One scene shows no spread."
        spread = f"{min(accuracies):.1%} to {max(accuracies):.1%}"
        return f"{verdict} new scenes like these {len(accuracies)}, which score from {spread}."


def _describe_result(
    inside: float, overlapping: float, accuracy: dict[str, float], kind: str | None
) -> str:
    network, position = accuracy["network"], accuracy["position_only"]
    simple = max(value for name, value in accuracy.items() if name != "network")
    if inside:
        nearness = f"{_share(inside)} of the test pixels lie inside a training patch"
    elif overlapping:
        nearness = f"No test pixel lies inside a training patch, but {_share(overlapping).lower()} "
        nearness += "of the test patches overlap one"
    else:
        nearness = "No test patch overlaps a training patch"
    facts = (
        f"{nearness}, and copying the nearest training label, without any spectrum, scores "
        f"{position:.1%} against the network's {network:.1%}."
    )
    if inside > MOSTLY and (kind in ("random", "per-class") or position > TELLING):
        meaning = "So this measures filling in between labelled pixels, not mapping new ground"
    elif network < position + MARGIN:
        meaning = "So the network has not shown that it knows more than where the classes lie"
    elif network < simple - MARGIN:
        meaning = "So the network does use the spectra, but a simpler model does better"
    elif overlapping:
        meaning = "So the network does use the spectra, though nearness may still flatter it"
    else:
        meaning = "So this is a fair estimate for new ground in this scene, for the classes tested"
    return f"{facts} {meaning}"


def _advise(
    inside: float, overlapping: float, kind: str | None, window: int, *, has_fields: bool
) -> str:
    if inside and kind is None:
        return "to judge the whole map, near and far, use a random sample of it"
    if inside and kind == "blocks":
        return f"to keep test pixels out of the training patches, try --buffer {window // 2}"
    if overlapping and kind not in ("blocks", None):
        return "to test away from the training pixels, try --split blocks:50%"
    if has_fields and kind not in ("fields", None):
        return "to test on fields that it has never seen, try --split fields:50%"
    return "to test another place or date, evaluate the run on a second labelled scene"


def _share(fraction: float) -> str:
    """Never round a few to none, or most to all."""
    if 0 < fraction < 0.005:
        return "Under 1%"
    return "Over 99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"
