"""Whether confidence means what it says: accuracy by confidence, and the calibration error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

BINS = 15

Reliability = dict[str, Any]


def measure_reliability(confidence: ArrayLike, right: ArrayLike) -> Reliability:
    """Sort answers into equal bins of their ``confidence``. The result is ready for JSON.

    ``calibration_error`` is the mean gap between a bin's confidence and its accuracy, over the
    answers: the expected calibration error.
    """
    confidence = np.asarray(confidence, float)
    bins = np.clip(confidence * BINS, 0, BINS - 1).astype(int)
    sums = [np.bincount(bins, each, BINS) for each in (None, confidence, np.asarray(right, float))]
    return _summarise(np.column_stack(sums))


def add_reliabilities(parts: Sequence[Mapping[str, Any]]) -> Reliability:
    """Return the reliability of all the parts' answers together."""
    sums = np.zeros((BINS, 3))
    for row in (row for part in parts for row in part["bins"]):
        sums[row["bin"]] += row["samples"] * np.array([1, row["confidence"], row["accuracy"]])
    return _summarise(sums)


def _summarise(sums: Any) -> Reliability:
    """``sums`` holds each bin's number of answers, their total confidence, and the right ones."""
    total, claimed, right = sums.sum(axis=0).tolist()
    return {
        "calibration_error": float(np.abs(sums[:, 1] - sums[:, 2]).sum() / total),
        "confidence": claimed / total,
        "accuracy": right / total,
        "bins": [
            {"bin": index, "samples": round(n), "confidence": sure / n, "accuracy": hits / n}
            for index, (n, sure, hits) in enumerate(sums.tolist())
            if n
        ],
    }
