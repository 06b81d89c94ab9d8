"""How far a scene's spectra lie from those that a model was trained on, and why.

Distances are taken in the model's own components, in which the training scene has unit variance,
as the root mean square over the components.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from capsule_zoo.scenes.features.spectra import Matrix, draw_sample
from capsule_zoo.scenes.scene import Scene

LANDMARKS = 256
MEASURED_PIXELS = 1000
# A scene is as far as the nearest quarter of its pixels, so the rest may be cloud or new ground.
NEAREST_SHARE = 0.25
# The limit, and the factor on the training scene's own distance that may raise it.
FAR = 1.5
FAR_FACTOR = 1.7
# Gains within this factor of 1 are put down to the light. Such a gain is undone if it moves the
# spectra by more standard deviations than ground differs by.
MILD_GAIN = 1.4
GROUND_DEVIATIONS = 4.0
_BANDS_PER_DEGREE = 12
# A fault explains a scene if undoing it leaves this share of the gap between the mean spectra.
_LEFT_OVER = 0.2
_NEAR = 0.3
# Cloud raises the mean as a gain does, but leaves some ground this near.
_CLEAR_GROUND = 1.2
_VANISHING = 0.02


def choose_landmarks(scene: Scene, train_mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return spectra that stand for a scene: some at random, and a training pixel of each class."""
    assert scene.labels is not None
    spectra = np.random.default_rng(0).permutation(draw_sample(scene, train_mask, False, 0).spectra)
    _, firsts = np.unique(scene.labels[train_mask], return_index=True)
    places = np.argwhere(train_mask)[firsts].tolist()
    classes = [scene.read(slice(row, row + 1), slice(col, col + 1))[0] for row, col in places]
    with np.errstate(over="ignore"):
        chosen = np.concatenate([spectra[:LANDMARKS], *classes], dtype=np.float32)
    return np.where(scene.usable_bands, chosen, np.float32(0))


@dataclass(frozen=True)
class Familiar:
    """The training scene, over the bands that the model uses.

    Attributes:
        mean: Its mean spectrum.
        spread: Each band's standard deviation.
        axes: (bands, components): from centred spectra to the model's components.
        landmarks: Its mean and then some of its spectra, which a format 1 run lacks.
    """

    mean: Matrix
    spread: Matrix
    axes: Matrix
    landmarks: Matrix

    def limit(self) -> float:
        """Return the distance beyond which a scene is unfamiliar."""
        if len(self.landmarks) == 1:
            return FAR * FAR_FACTOR
        second_nearest = np.sort(self._gaps(self.landmarks), axis=1)[:, 1]
        return max(FAR, FAR_FACTOR * float(np.quantile(second_nearest, NEAREST_SHARE)))

    def distance(self, spectra: Matrix) -> float:
        """Return how far these spectra lie from their nearest landmarks."""
        some = np.random.default_rng(0).permutation(len(spectra))[:MEASURED_PIXELS]
        return float(np.quantile(self._gaps(spectra[some]).min(axis=1), NEAREST_SHARE))

    def light_correction(self, spectra: Matrix) -> Matrix | None:
        """Return a gain for each band that undoes a mild change of light, if one matters."""
        lengths = np.linalg.norm((spectra - self.mean) @ self.axes, axis=1)
        is_ground = lengths <= 3 * np.quantile(lengths, NEAREST_SHARE)
        centre = spectra[is_ground].mean(axis=0)
        degree = min(2, len(centre) // _BANDS_PER_DEGREE)
        shapes = np.vander(np.linspace(-1, 1, len(centre)), degree + 1)
        effects = self.axes.T @ (shapes * centre[:, None])
        gains = shapes @ np.linalg.lstsq(effects, self.mean @ self.axes, rcond=None)[0]
        if not 1 / MILD_GAIN < gains.min() <= gains.max() < MILD_GAIN:
            return None
        moved = np.linalg.norm((centre * gains - centre) @ self.axes)
        left = np.linalg.norm((centre * gains - self.mean) @ self.axes)
        # Among many bands, other ground seldom lies just where other light would put it.
        is_telling = degree > 0 and moved > max(1, 2 * left)
        is_nearer = self.distance(spectra * gains) < 0.9 * self.distance(spectra)
        return gains if is_telling or (moved > GROUND_DEVIATIONS and is_nearer) else None

    def find_fault(self, spectra: Matrix, *, is_far: bool) -> str | None:
        """Name a fault whose undoing turns these spectra into the training scene's.

        Dark ground looks like bright ground at a lower gain, so unless the scene ``is_far``, its
        spread must bear the fault out as well as its mean.
        """
        mean, spread = spectra.mean(axis=0), spectra.std(axis=0)
        gain = float(mean @ self.mean / (self.mean @ self.mean or 1)) or 1e-30
        offset = float(np.mean(mean - self.mean))
        order = np.argsort(mean)[np.argsort(np.argsort(self.mean))]
        scaled = f"its values are about {gain:.2g} times the training scene's"
        if abs(gain) < _VANISHING and (spread < _VANISHING * self.spread).all():
            return scaled
        is_cloud = gain > 1 and self.distance(spectra) < _CLEAR_GROUND
        is_mild = is_cloud or 1 / MILD_GAIN < gain < MILD_GAIN
        undone = {
            None if is_mild else scaled: (mean / gain, spread / abs(gain)),
            f"its values are offset by about {offset:+.3g}": (mean - offset, spread),
            "its bands are in reverse order": (mean[::-1], spread[::-1]),
            "its bands are in another order": (mean[order], spread[order]),
        }

        def mismatch(mean: Matrix, spread: Matrix) -> float:
            gaps = np.hypot(mean - self.mean, 0 if is_far else spread - self.spread)
            return float(np.sqrt(np.mean((gaps / self.spread) ** 2)))

        before = mismatch(mean, spread)
        allowed = before * (2 * _LEFT_OVER if is_far else _LEFT_OVER)
        if not is_far and before < _NEAR:
            return None
        return next((fault for fault, after in undone.items() if mismatch(*after) < allowed), None)

    def _gaps(self, spectra: Matrix) -> NDArray[Any]:
        gaps = cdist(spectra @ self.axes, self.landmarks @ self.axes)
        return np.asarray(gaps / np.sqrt(self.axes.any(axis=0).sum()))
