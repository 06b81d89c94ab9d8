"""Overall and average accuracy, Cohen's kappa and the confusion matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.text import class_name

Score = dict[str, Any]


def score(
    true_ids: ArrayLike, predicted_ids: ArrayLike, class_names: Mapping[int, str] = {}
) -> Score:
    """Score predicted class ids. The result is ready for JSON, with None for what is undefined.

    The ids are (samples,), or (samples, objects) where a sample shows several objects. Such a
    sample is right when the two sets are equal, and ``metric`` is then ``exact_set_match``; the
    other figures count objects, each missed one paired with one that was wrongly reported.
    """
    true, predicted = np.asarray(true_ids, np.int64), np.asarray(predicted_ids, np.int64)
    if true.shape != predicted.shape or true.ndim not in (1, 2):
        raise ValueError(
            "The true and the predicted ids must both be (samples,) or (samples, objects), but "
            f"they are {true.shape} and {predicted.shape}."
        )
    several = true.ndim == 2 and true.shape[1] > 1
    if several:
        true, predicted = _paired(true, predicted)
    right = (true == predicted).all(axis=1) if several else (true == predicted).ravel()
    ids = np.union1d(np.union1d(true, predicted), np.array(list(class_names), np.int64))
    cells = np.searchsorted(ids, true) * len(ids) + np.searchsorted(ids, predicted)
    confusion = np.bincount(cells.ravel(), minlength=len(ids) ** 2).reshape(len(ids), len(ids))
    metric = "exact_set_match" if several else "accuracy"
    return _describe(metric, ids, confusion, (int(right.sum()), len(right)), class_names)


def add_scores(scores: Sequence[Score]) -> Score:
    """Return the score of all their samples together. Each sample has one class."""
    names = {row["id"]: row["name"] for each in scores for row in each["per_class"]}
    ids = np.array(sorted(names))
    confusion = np.zeros((len(ids), len(ids)), np.int64)
    for each in scores:
        places = np.searchsorted(ids, each["class_ids"])
        confusion[np.ix_(places, places)] += each["confusion"]
    return _describe(
        "accuracy", ids, confusion, (int(confusion.trace()), int(confusion.sum())), names
    )


def _describe(
    metric: str,
    ids: NDArray[Any],
    confusion: NDArray[Any],
    right_of: tuple[int, int],
    class_names: Mapping[int, str],
) -> Score:
    hits, actual, claimed = (
        counts.tolist() for counts in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    )
    recalls = [hit / count for hit, count in zip(hits, actual, strict=True) if count]
    total, chance = sum(actual), sum(a * c for a, c in zip(actual, claimed, strict=True))
    return {
        "metric": metric,
        "overall_accuracy": _ratio(*right_of),
        "average_accuracy": _ratio(sum(recalls), len(recalls)),
        "kappa": _ratio(total * sum(hits) - chance, total**2 - chance),
        "samples": right_of[1],
        "class_ids": ids.tolist(),
        "confusion": confusion.tolist(),
        "per_class": [
            {
                "id": class_id,
                "name": class_name(class_id, class_names),
                "samples": actual[index],
                "accuracy": _ratio(hits[index], actual[index]),
                "precision": _ratio(hits[index], claimed[index]),
            }
            for index, class_id in enumerate(ids.tolist())
        ],
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _paired(true: NDArray[Any], predicted: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Order each row so that the objects found in both come first, at the same places."""

    def shared_first(own: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
        own = np.sort(own, axis=1)
        earlier_copies = np.tril(own[:, :, None] == own[:, None, :], -1).sum(axis=2)
        missing = earlier_copies >= (own[:, :, None] == other[:, None, :]).sum(axis=2)
        return np.take_along_axis(own, np.argsort(missing, axis=1, kind="stable"), axis=1)

    return shared_first(true, predicted), shared_first(predicted, true)
