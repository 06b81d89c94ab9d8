"""Stratified random draws from a list of labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def quotas(sizes: NDArray[Any], share: float, least: int) -> NDArray[np.int64]:
    """Divide ``share`` of the total among classes, by the largest remainders.

    Each class gets at least ``least``, and keeps one member back unless that is its only one.
    """
    exact = sizes * share
    most = np.maximum(sizes - 1, least)
    counts = np.clip(np.floor(exact), least, most).astype(np.int64)
    missing = max(1, round(float(exact.sum()))) - int(counts.sum())
    by_remainder = np.argsort(counts - exact, kind="stable")
    has_room = (counts < most) & (counts < exact)
    counts[by_remainder[has_room[by_remainder]][: max(0, missing)]] += 1
    return counts


def draw(labels: NDArray[Any], counts: NDArray[Any], rng: np.random.Generator) -> Mask:
    """Mark ``counts[k]`` random members of the class with the k-th smallest id."""
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts = np.unique(labels[order], return_index=True)
    chosen = np.zeros(len(labels), bool)
    for start, count in zip(starts, counts, strict=True):
        chosen[order[start : start + count]] = True
    return chosen


def draw_share(
    labels: NDArray[Any], share: float, rng: np.random.Generator, *, least: int = 1
) -> Mask:
    """Mark ``share`` of the labels, class by class."""
    return draw(labels, quotas(np.unique(labels, return_counts=True)[1], share, least), rng)
