"""Holding another scene against the training scene before it is mapped."""

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.scenes.features.spectra import sample_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.familiarity import Familiar
from capsule_zoo.scenes.transfer.resampling import estimation_error, scale_bands

# The share of the leading components' variance that estimated bands may get wrong.
MOST_BAND_ERROR = 0.05
_WAY_THROUGH = "To go on regardless, add --allow-unfamiliar."


def screen_scene(classifier: SceneClassifier, scene: Scene) -> Scene:
    """Return the scene, in the training scene's light, or refuse one that would be mapped wrongly.

    It must have the bands and the scale of the training scene already.
    """
    _require_faithful_bands(classifier, scene)
    used = classifier.preprocessor.used.cpu().numpy()
    try:
        spectra = sample_scene(scene).spectra[:, used].astype(np.float64)
    except InputError:
        return scene  # A scene without data gets an empty map; a damaged one fails when read.
    familiar = _describe_training(classifier)
    gains = familiar.light_correction(spectra)
    distance = familiar.distance(spectra if gains is None else spectra * gains)
    limit = familiar.limit()
    fault = None
    if gains is None or distance > limit:
        fault = familiar.find_fault(spectra, is_far=distance > limit)
    if fault or distance > limit:
        raise InputError(_explain_refusal(scene, fault, distance, limit))
    if gains is None:
        return scene
    notice(
        f"{scene.source}: is {1 / gains.mean():.2f} times as bright as the training scene, which "
        "is undone before it is classified."
    )
    every_band = np.ones(len(used))
    every_band[used] = gains
    return scale_bands(scene, every_band)


def _require_faithful_bands(classifier: SceneClassifier, scene: Scene) -> None:
    """Estimated spectra are plausible by design, so judge them by what the estimate loses."""
    preprocessor, error = classifier.preprocessor, estimation_error(scene)
    if error is None:
        return
    gains = preprocessor.edge_gain.cpu().numpy()
    errors = error @ preprocessor.projection.cpu().numpy()[:, : len(gains)]
    lost = (errors * (classifier.origin.band_covariance @ errors)).sum(axis=0)
    # A component that is nearly as noisy as the noisiest is no loss.
    signal = np.maximum(1 - 1.5 * (gains.min() / gains) ** 2, 1e-6)
    share = np.average(lost, weights=signal)
    if share > MOST_BAND_ERROR:
        raise InputError(
            f"{scene.source}: the run's bands cannot be resampled well from its wavelengths: about "
            f"{min(share, 1):.0%} of what the model reads would be lost (limit "
            f"{MOST_BAND_ERROR:.0%}). Train on a scene with these bands. {_WAY_THROUGH}"
        )


def _describe_training(classifier: SceneClassifier) -> Familiar:
    preprocessor, covariance = classifier.preprocessor, classifier.origin.band_covariance
    used = preprocessor.used.cpu().numpy()
    mean = preprocessor.mean.cpu().double().numpy()[used]
    axes = preprocessor.projection.cpu().double().numpy()[used, : preprocessor.components]
    landmarks = mean[None]
    if len(classifier.origin.landmarks):
        landmarks = np.vstack([mean, classifier.origin.landmarks[:, used]])
    return Familiar(mean, np.sqrt(covariance.diagonal()[used], dtype=float), axes, landmarks)


def _explain_refusal(scene: Scene, fault: str | None, distance: float, limit: float) -> str:
    measured = f" (distance {distance:.1f}, limit {limit:.1f})" if distance > limit else ""
    fault = fault or "it is another product, or has another calibration, atmosphere or season"
    return (
        f"{scene.source}: its spectra are unlike those that the run was trained on{measured}, so "
        f"the classes would be wrong. The likely cause is that {fault}. Check its units, scale "
        f"factor, offset and band order, or train on this scene. {_WAY_THROUGH}"
    )
