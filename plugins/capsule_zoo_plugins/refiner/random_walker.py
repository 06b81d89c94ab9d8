import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from capsule_zoo import Refiner
from capsule_zoo.scenes import Scene
from capsule_zoo.scenes.features.spectra import Matrix, sample_scene, smoothest_axes
from capsule_zoo_plugins.refiner import Indices, Mask, Scores

# Influence falls by e with each radius, and tiles overlap by this many.
OVERLAP_RADII = 5
LARGEST_RADIUS = 50
# Smaller weights change nothing, and their products are subnormal numbers, which are slow.
LARGEST_COST = 25
# Resampling repeats pixels, and a repeat says nothing of the noise. But if fewer than this share
# of neighbours differ, the cube has no noise, and every difference is an edge.
NOISY_SHARE = 0.2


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


def neighbours(valid: Mask) -> Indices:
    """Return the (2, pairs) indices, among the valid pixels, of those that share a side."""
    index = np.where(valid, np.cumsum(valid).reshape(valid.shape) - 1, -1)
    across, down = (index[:, :-1], index[:, 1:]), (index[:-1], index[1:])
    pairs = np.hstack([np.reshape(across, (2, -1)), np.reshape(down, (2, -1))])
    return pairs[:, (pairs >= 0).all(axis=0)]


@dataclass(frozen=True)
class EdgeMetric:
    """A linear map of spectra under which the median step within a field has length 1.

    Its axes are the minimum noise fraction components, so the bands' units do not matter. Noise
    is measured between neighbours of one predicted class: where fields are small, most other
    steps are edges.
    """

    scene: Scene
    mean: Matrix
    axes: Matrix

    @classmethod
    def fit(cls, scene: Scene, scores: Scores, valid: Mask, components: int) -> "EdgeMetric":
        """Fit to a sample of the scene, which must have a valid pixel."""
        sample = sample_scene(scene)
        spectra = sample.spectra[:, scene.usable_bands].astype(np.float64)
        mean = spectra.mean(axis=0)
        spread = np.where(np.ptp(spectra, axis=0) > 0, spectra.std(axis=0), np.inf)
        standard = (spectra - mean) / spread
        pixels = tuple(sample.places.T)
        best = np.where(valid[pixels], scores[pixels].argmax(axis=1), np.nan)
        sample = replace(sample, pairs=sample.pairs[sample.differences(best) == 0])
        differ = sample.differences(sample.spectra[:, scene.usable_bands]).any(axis=1)
        if differ.sum() > NOISY_SHARE * differ.size:
            sample = replace(sample, pairs=sample.pairs[differ])
        axes = smoothest_axes(standard, sample, components)[:, :components]
        steps = sample.differences(standard @ axes)
        noise = np.sqrt(np.maximum((steps**2).sum(axis=0) / max(len(steps), 1), 1e-4))
        typical = np.median(np.linalg.norm(steps / noise, axis=1)) if len(steps) else 0
        return cls(scene, mean, axes / noise / (spread[:, None] * max(float(typical), 1e-6)))

    def features(self, window: tuple[slice, slice], valid: Mask) -> Matrix:
        """Return the (pixels, components) image of a window's ``valid`` pixels."""
        good = self.scene.usable_bands
        lines = zip(self.scene.read(*window), valid, strict=True)
        return np.vstack([(line[has][:, good] - self.mean) @ self.axes for line, has in lines])
