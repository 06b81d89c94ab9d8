import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from capsule_zoo import Refiner
from capsule_zoo.scenes import Scene
from capsule_zoo.scenes.features.spectra import Matrix
from capsule_zoo_plugins.refiner import Indices, Mask, Scores
from capsule_zoo_plugins.refiner._edges import EdgeMetric, neighbours

# Influence falls by e with each radius, and tiles overlap by this many.
OVERLAP_RADII = 5
LARGEST_RADIUS = 50
# Smaller weights change nothing, and their products are subnormal numbers, which are slow.
LARGEST_COST = 25


@dataclass(kw_only=True)
class RandomWalkerRefiner(Refiner):
    """Spread class scores and training labels within fields, and not across their edges.

    Let ``P0`` be the network's scores, scaled to sum to 1. Pixels that share a side are joined
    with weight ``exp(-sharpness * max(d - 1, 0) - trust * |P0_p - P0_q|_1 / 2)``, where ``d`` is
    their spectral distance over the median within fields. With ``L`` that graph's Laplacian, it
    solves ``(radius^2 L + I) P = P0`` with the training pixels held at their labels. After Grady
    (2005), Multilabel Random Walker Image Segmentation Using Prior Models.

    Args:
        radius: About how many pixels a score spreads through a uniform field.
        sharpness: How firmly an edge in the spectra stops it. 0 ignores the spectra.
        trust: How firmly an edge in the network's own map stops it.
        components: The minimum noise fraction components over which distances are taken.
    """

    radius: float = 8.0
    sharpness: float = 4.0
    trust: float = 4.0
    components: int = 10

    def __post_init__(self) -> None:
        if not 0 < self.radius <= LARGEST_RADIUS:
            raise ValueError(f"radius must lie in (0, {LARGEST_RADIUS}], got {self.radius}.")
        for name, value in (("sharpness", self.sharpness), ("trust", self.trust)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more, and finite, got {value}.")
        if self.components < 1:
            raise ValueError(f"components must be at least 1, got {self.components}.")

    def refine(self, scores: Scores, scene: Scene, pinned: Indices, valid: Mask) -> Scores:
        metric = EdgeMetric.fit(scene, scores, valid, self.components) if valid.any() else None

        def walk(window: tuple[slice, slice]) -> Scores:
            has_data = valid[window]
            refined = np.zeros(scores[window].shape, np.float32)
            if metric is not None and has_data.any():
                prior = scores[window][has_data].astype(np.float64) + 1e-12
                prior /= prior.sum(axis=1, keepdims=True)
                graph = self._graph(metric.features(window, has_data), prior, neighbours(has_data))
                refined[has_data] = _solve(graph, prior, pinned[window][has_data])
            return refined

        return self.by_tile(scores, math.ceil(OVERLAP_RADII * self.radius), walk)

    def _graph(self, features: Matrix, prior: Matrix, pairs: Indices) -> sparse.csr_array:
        first, second = pairs
        distance = np.linalg.norm(features[first] - features[second], axis=1)
        disagreement = np.abs(prior[first] - prior[second]).sum(axis=1) / 2
        cost = self.sharpness * np.maximum(distance - 1, 0) + self.trust * disagreement
        weights = self.radius**2 * np.exp(-np.minimum(cost, LARGEST_COST))
        one_way = sparse.csr_array((weights, (first, second)), shape=(len(prior), len(prior)))
        return one_way + one_way.T


def _solve(graph: sparse.csr_array, prior: Matrix, pinned: Indices) -> Matrix:
    free = pinned < 0
    result = np.where(free[:, None], prior, pinned[:, None] == np.arange(prior.shape[1]))
    if free.any():
        edges = graph[free]
        system = sparse.diags_array(edges.sum(axis=1) + 1) - edges[:, free]
        # The system is symmetric and diagonally dominant, so it needs no pivoting.
        factors = splu(
            system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
        result[free] = factors.solve(result[free] + edges[:, ~free] @ result[~free])
    return result
