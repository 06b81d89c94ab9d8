"""How far apart two spectra are, on a scale that a scene sets for itself."""

from dataclasses import dataclass, replace

import numpy as np

from capsule_zoo.scenes import Scene
from capsule_zoo.scenes.features.spectra import Matrix, sample_scene, smoothest_axes
from capsule_zoo_plugins.refiner import Indices, Mask, Scores

# Resampling repeats pixels, and a repeat says nothing of the noise. But if fewer than this share
# of neighbours differ, the cube has no noise, and every difference is an edge.
NOISY_SHARE = 0.2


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
