"""How far a scene's test accuracy can be trusted: baselines, and nearness to training pixels."""

from typing import Any

from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo.evaluation.baselines import nearest_labels, spectral_baselines
from capsule_zoo.evaluation.metrics import score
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
    known = split.train | split.validation
    truth = scene.labels[split.test]
    by_position = nearest_labels(scene.labels, known, split.test)
    baselines = {"position_only": score(truth, by_position, scene.class_names)}
    baselines |= spectral_baselines(scene, scene.labels, known, split.test, seed)
    distance = ndimage.distance_transform_cdt(~known, "chessboard")[split.test]
    right = {"network": predicted[split.test] == truth, "position_only": by_position == truth}
    inside = float((distance <= window // 2).mean())
    accuracies = {name: result["overall_accuracy"] for name, result in baselines.items()}
    accuracies["network"] = float(right["network"].mean())
    overlapping = float((distance < window).mean())
    kind = parse_split(split_spec).kind if split_spec else None
    facts = _describe_result(inside, overlapping, accuracies, kind)
    advice = _advise(inside, overlapping, kind, window, has_fields=not are_scattered(scene.labels))
    return {
        "baselines": baselines,
        "leakage": {
            "window": window,
            "test_pixels_near_training": inside,
            "test_patches_overlapping_training": overlapping,
            "accuracy_by_distance": _by_distance(distance, right),
            "preprocessing_saw_unlabelled_pixels": not inductive,
            "verdict": f"{facts}; {advice}.",
        },
    }


def _by_distance(distance: NDArray[Any], right: dict[str, NDArray[Any]]) -> list[dict[str, Any]]:
    """Score the test pixels at distances 1, 2, 3-4, 5-8 and so on, where there are any."""
    rows, low, high = [], 1, 1
    while low <= distance.max():
        if (within := (distance >= low) & (distance <= high)).any():
            accuracies = {name: float(hits[within].mean()) for name, hits in right.items()}
            rows.append({"from": low, "to": high, "samples": int(within.sum()), **accuracies})
        low, high = high + 1, 2 * high
    return rows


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
