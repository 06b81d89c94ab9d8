"""Choosing the pixels whose labels would teach a model most."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.inference import Tile

FEWEST_CANDIDATES, CANDIDATES_PER_POINT = 5000, 10


@dataclass(frozen=True)
class Candidates:
    """Some pixels. ``doubt`` is 1 less the likeliest class's lead, and the lowest ``lots`` win."""

    places: NDArray[np.int64]
    confidence: NDArray[np.float32]
    doubt: NDArray[np.float32]
    novelty: NDArray[np.float32]
    embedded: NDArray[np.float32]
    lots: NDArray[np.float64]

    def take(self, chosen: NDArray[Any]) -> "Candidates":
        """Return those with these indices."""
        return Candidates(*(getattr(self, each.name)[chosen] for each in fields(self)))


def gather_candidates(
    tiles: Iterable[Tile], allowed: NDArray[np.bool_], points: int, seed: int
) -> Candidates | None:
    """Draw a bounded number of ``allowed`` pixels with data, in proportion to their doubt."""
    rng, kept = np.random.default_rng(seed), None
    for tile in tiles:
        assert tile.novelty is not None and tile.embedded is not None
        free = tile.valid & allowed[tile.rows, tile.cols]
        second, first = np.sort(tile.confidence[free])[:, -2:].T
        doubt = np.maximum(1 - first + second, 1e-6)
        places = np.argwhere(free) + np.array([tile.rows.start, tile.cols.start])
        lots = rng.exponential(size=len(doubt)) / doubt
        found: list[Any] = [places, first, doubt, tile.novelty[free], tile.embedded[free], lots]
        if kept is not None:
            found = list(map(np.concatenate, zip(vars(kept).values(), found, strict=True)))
        most = max(FEWEST_CANDIDATES, CANDIDATES_PER_POINT * points)
        kept = Candidates(*found).take(found[-1].argsort()[:most])
    return kept if kept is not None and len(kept.lots) else None


def choose_points(candidates: Candidates, points: int, limit: float) -> Candidates:
    """Take the most doubtful pixel, mark down those that are like it or near it, and repeat.

    A pixel that is more like a training pixel than most candidates are starts marked down.

    Args:
        limit: The distance between embedded pixels beyond which they are wholly unlike.
    """
    places, embedded = candidates.places, candidates.embedded
    worth = candidates.doubt * np.minimum(1, candidates.novelty / np.median(candidates.novelty))
    # Half the spacing of a regular grid of that many points.
    spacing = math.sqrt(math.prod(np.ptp(places, axis=0) + 1.0) / points) / 2
    unlike, apart, chosen = np.ones(len(worth)), np.ones(len(worth)), []
    for _ in range(min(points, len(worth))):
        best = int(np.argmax(worth * apart * (unlike + 1e-3)))
        chosen.append(best)
        unlike = np.minimum(unlike, np.linalg.norm(embedded - embedded[best], axis=1) / limit)
        apart = np.minimum(apart, np.linalg.norm(places - places[best], axis=1) / spacing)
    return candidates.take(np.array(chosen))
