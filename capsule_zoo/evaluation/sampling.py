"""A stratified random sample of a map's pixels, with its classes as the strata.

Olofsson et al. (2014), doi:10.1016/j.rse.2014.02.015.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.evaluation.class_map import ClassMap, Cover

STRATIFIED = "stratified random"
MOST_POINTS = 100_000


@dataclass(frozen=True)
class Drawn:
    """Points in random order, so that the first ones of the file are a random sample too.

    Attributes:
        pixels: (n, 2) row, column.
        strata: The map's class at each.
        weights: How many of its stratum's pixels each stands for, at their mean size.
    """

    pixels: NDArray[np.int64]
    strata: NDArray[np.int64]
    weights: NDArray[np.float64]


def expect_error(covers: Mapping[int, Cover], counts: Mapping[int, int], accuracy: float) -> float:
    """Return the standard error of overall accuracy, if every class is mapped so accurately."""
    total = sum(cover.ground for cover in covers.values())
    sampled = [key for key, cover in covers.items() if counts[key] < cover.pixels]
    spread = sum((covers[key].ground / total) ** 2 / counts[key] for key in sampled)
    return float(np.sqrt(accuracy * (1 - accuracy) * spread))


def allocate_points(
    covers: Mapping[int, Cover], least: int, error: float, accuracy: float, total: int | None
) -> dict[int, int]:
    """Give each class ``least`` points, then one by one where they lower the variance most.

    That ends at ``total`` points or, without one, at the standard ``error``.
    """
    pixels = np.array([cover.pixels for cover in covers.values()])
    ground = np.array([cover.ground for cover in covers.values()])
    variances = accuracy * (1 - accuracy) * (ground / ground.sum()) ** 2
    counts = np.minimum(pixels, least)
    if total is not None and counts.sum() > total:
        raise InputError(
            f"--points {total}: {len(covers)} classes with {least} points each take "
            f"{counts.sum()}. Raise it, or lower --per-class."
        )
    while (has_room := counts < pixels).any():
        is_precise = (variances / counts)[has_room].sum() <= error**2
        if is_precise if total is None else counts.sum() == total:
            break
        if counts.sum() >= MOST_POINTS:
            raise InputError(f"That takes over {MOST_POINTS:,} points. Ask for less precision.")
        counts[np.argmax(has_room * variances / counts / (counts + 1))] += 1
    return dict(zip(covers, counts.tolist(), strict=True))


def draw_points(classes: ClassMap, counts: Mapping[int, int], seed: int) -> Drawn:
    """Draw so many pixels of each class. With one seed, a larger sample holds a smaller one."""
    ranks = {key: _draw_ranks(classes.covers[key].pixels, counts[key], seed, key) for key in counts}
    found: dict[int, list[NDArray[Any]]] = {key: [] for key in counts}
    for rows, ids in classes.read_strips():
        for key, count in zip(*np.unique(ids, return_counts=True), strict=True):
            if key not in ranks:
                continue
            here = ranks[key][(ranks[key] >= 0) & (ranks[key] < count)]
            if len(here):
                found[key].append(np.flatnonzero(ids == key)[here] + rows[0] * ids.shape[1])
            ranks[key] -= count
    places = np.concatenate([part for parts in found.values() for part in parts])
    pixels = np.column_stack(np.divmod(places, classes.plane.shape[1]))
    strata = np.repeat(list(counts), list(counts.values()))
    sizes = np.broadcast_to(classes.measure(*pixels.T), len(pixels))
    weights = np.zeros(len(pixels))
    for key in counts:
        within = sizes[strata == key]
        weights[strata == key] = classes.covers[key].pixels * within / within.sum()
    order = np.random.default_rng(seed).permutation(len(pixels))
    return Drawn(pixels[order], strata[order], weights[order])


def _draw_ranks(pixels: int, count: int, seed: int, key: int) -> NDArray[np.int64]:
    """Return different numbers below ``pixels``, with no array of that length."""
    generator, ranks = np.random.default_rng([seed, key, 1]), set[int]()
    while len(ranks) < count:
        ranks.update(generator.integers(pixels, size=count - len(ranks)).tolist())
    return np.array(sorted(ranks))
