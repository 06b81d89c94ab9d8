"""Refusing a scene whose spectra lie far from those that a model was trained on.

Distances are taken in the model's own components, in which the training scene has unit variance,
as the root mean square over the components.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.spectra import Matrix
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.resampling import MixedCube, sample_spectra
from capsule_zoo.scenes.transfer.training_scene import Sensor, TrainingScene

MEASURED_PIXELS = 1000
# A scene is as far as the nearest quarter of its pixels, so the rest may be cloud or new ground.
NEAREST_SHARE = 0.25
# The limit, and the factor on the training scene's own distance that may raise it.
FAR, FAR_FACTOR = 1.5, 1.7
# Gains within this factor of 1 are put down to the light. Such a gain is undone if it moves the
# spectra by more standard deviations than ground differs by.
MILD_GAIN, GROUND_DEVIATIONS = 1.4, 4.0
# The share of the leading components' variance that estimated bands may get wrong.
MOST_BAND_ERROR = 0.05
_BANDS_PER_DEGREE = 12
# A fault explains a scene if undoing it leaves this share of a mismatch of at least this size.
_LEFT_OVER, _LEAST_MISMATCH = 0.2, 0.3
# Cloud raises the mean as a gain does, but leaves some ground this near.
_CLEAR_GROUND = 1.2
_VANISHING = 0.02
_BENEFIT_OF_DOUBT = 3
_WAY_THROUGH = "To go on regardless, add --allow-unfamiliar."


def screen_scene(scene: Scene, origin: TrainingScene, preprocessor: Preprocessor) -> Scene:
    """Return what ``match_bands`` gave in the training scene's light, or refuse it."""
    advice = "Pass those bands, or add --allow-unfamiliar if these are the same under other names."
    require_same_band_ids(scene, origin.sensor, advice)
    _require_faithful_bands(scene, origin, preprocessor)
    familiar = _Familiar(origin, preprocessor)
    spectra = sample_spectra(scene)[:, familiar.used]
    if not len(spectra):
        return scene
    gains = familiar.fit_light(spectra)
    distance = familiar.measure(spectra if gains is None else spectra * gains)
    is_far, fault = distance > familiar.limit, None
    if is_far or gains is None:
        fault = familiar.find_fault(spectra, is_far=is_far)
    if is_far or fault:
        measured = f" (distance {distance:.1f}, limit {familiar.limit:.1f})" if is_far else ""
        fault = fault or "it is another product, or has another calibration, atmosphere or season"
        raise InputError(
            f"{scene.source}: its spectra are unlike those that the run was trained on{measured}, "
            f"so the classes would be wrong. The likely cause is that {fault}. Check its units, "
            f"scale factor, offset and band order, or train on this scene. {_WAY_THROUGH}"
        )
    if gains is None:
        return scene
    notice(
        f"{scene.source}: is {1 / gains.mean():.2f} times as bright as in training; undoing that."
    )
    factors = scene.usable_bands * 1.0
    factors[familiar.used] = gains
    return replace(scene, cube=MixedCube(scene, np.diag(factors)), nodata=None)


def require_same_band_ids(scene: Scene, sensor: Sensor, advice: str) -> None:
    """Band files without wavelengths are paired in order, and a neighbouring band looks usual."""
    given, known = list(scene.band_ids), list(sensor.band_ids)
    if not (given and known) or (scene.wavelengths is not None and sensor.wavelengths):
        return
    is_same_naming = given[0][0].isdigit() == known[0][0].isdigit()
    if is_same_naming and given != known:
        raise InputError(
            f"{scene.source}: its files are the bands {', '.join(given)}, and the run was trained "
            f"on {', '.join(known)}. {advice}"
        )


def _require_faithful_bands(
    scene: Scene, origin: TrainingScene, preprocessor: Preprocessor
) -> None:
    """Estimated spectra are plausible by design, so judge them by what the estimate loses."""
    if not isinstance(scene.cube, MixedCube) or scene.cube.error is None:
        return
    gains = preprocessor.edge_gain.cpu().numpy()
    errors = scene.cube.error @ preprocessor.projection.cpu().numpy()[:, : len(gains)]
    lost = (errors * (origin.band_covariance @ errors)).sum(axis=0)
    # A component that is nearly as noisy as the noisiest is no loss.
    share = np.average(lost, weights=np.maximum(1 - 1.5 * (gains.min() / gains) ** 2, 1e-6))
    if share > MOST_BAND_ERROR:
        raise InputError(
            f"{scene.source}: the run's bands cannot be resampled well from its wavelengths: about "
            f"{min(share, 1):.0%} of what the model reads would be lost (limit "
            f"{MOST_BAND_ERROR:.0%}). Train on a scene with these bands. {_WAY_THROUGH}"
        )


class _Familiar:
    """The training scene over the bands that the model uses. Its mean is always a landmark."""

    def __init__(self, origin: TrainingScene, preprocessor: Preprocessor) -> None:
        self.used = used = preprocessor.used.cpu().numpy()
        self.mean = preprocessor.mean.cpu().double().numpy()[used]
        self.spread = np.sqrt(origin.band_covariance.diagonal()[used], dtype=float)
        self.axes = preprocessor.projection.cpu().double().numpy()[used, : preprocessor.components]
        self.landmarks = np.vstack([self.mean, origin.landmarks.reshape(-1, len(used))[:, used]])
        own_distance = FAR
        if len(self.landmarks) > 1:
            second_nearest = np.sort(self._measure_gaps(self.landmarks), axis=1)[:, 1]
            own_distance = float(np.quantile(second_nearest, NEAREST_SHARE))
        self.limit = max(FAR, FAR_FACTOR * own_distance)

    def measure(self, spectra: Matrix) -> float:
        """Return how far these spectra lie from their nearest landmarks."""
        some = np.random.default_rng(0).permutation(len(spectra))[:MEASURED_PIXELS]
        return float(np.quantile(self._measure_gaps(spectra[some]).min(axis=1), NEAREST_SHARE))

    def fit_light(self, spectra: Matrix) -> Matrix | None:
        """Return a gain for each band that undoes a mild change of light, if one matters."""
        lengths = np.linalg.norm((spectra - self.mean) @ self.axes, axis=1)
        centre = spectra[lengths <= 3 * np.quantile(lengths, NEAREST_SHARE)].mean(axis=0)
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
        is_nearer = self.measure(spectra * gains) < 0.9 * self.measure(spectra)
        return gains if is_telling or (moved > GROUND_DEVIATIONS and is_nearer) else None

    def find_fault(self, spectra: Matrix, *, is_far: bool) -> str | None:
        """Name the fault whose undoing best turns these spectra into the training scene's.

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

        def mismatch(mean: Matrix, spread: Matrix) -> float:
            gaps = np.hypot(mean - self.mean, 0 if is_far else spread - self.spread)
            return float(np.sqrt(np.mean((gaps / self.spread) ** 2)))

        before = mismatch(mean, spread)
        after: dict[str | None, float] = {
            scaled: mismatch(mean / gain, spread / abs(gain)),
            f"its values are offset by about {offset:+.3g}": mismatch(mean - offset, spread),
            "its bands are in reverse order": mismatch(mean[::-1], spread[::-1]),
            # This fits at least as well as reversing does, so it has to fit clearly better.
            "its bands are in another order": 2 * mismatch(mean[order], spread[order]),
        }
        if 1 / MILD_GAIN < gain < MILD_GAIN:
            # That is no fault, and in a flat spectrum it is easily taken for an offset.
            after[None] = after.pop(scaled) / _BENEFIT_OF_DOUBT
        elif gain > 1 and self.measure(spectra) < _CLEAR_GROUND:
            del after[scaled]
        best = min(after, key=after.__getitem__)
        if is_far:
            return best if after[best] < 2 * _LEFT_OVER * before else None
        return best if after[best] < _LEFT_OVER * before and before > _LEAST_MISMATCH else None

    def _measure_gaps(self, spectra: Matrix) -> Matrix:
        gaps = cdist(spectra @ self.axes, self.landmarks @ self.axes)
        return gaps / np.sqrt(self.axes.any(axis=0).sum())
