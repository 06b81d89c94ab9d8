"""Presenting another scene as a saved run expects it: the same bands, on the same scale."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.features.spectra import Matrix, sample_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.band_estimation import Spectra, estimator, interpolation
from capsule_zoo.scenes.transfer.training_scene import Sensor

# In units of the run's usual band spacing: centres this near are the same band, and a band is
# estimated only from one that is at most this far away.
SAME_BAND = 0.05
REACH = 2.5
MOSTLY_SAME = 0.8
# Bands between the run's hold what its covariance cannot know, so they err more than it predicts.
BETWEEN_BANDS = 2.0


@dataclass(frozen=True, eq=False)
class _Resampled:
    """A cube of ``stored @ weights + shift``, computed as it is read, with NaN for no data.

    ``error`` takes a centred spectrum of the run's to the error to expect of its estimated bands.
    """

    scene: Scene
    weights: NDArray[np.float32]
    shift: NDArray[np.float32]
    error: Matrix | None = None
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scene.shape[:2], len(self.shift))

    @property
    def path(self) -> Path | None:
        return getattr(self.scene.cube, "path", None)

    def __getitem__(self, window: Any, /) -> NDArray[Any]:
        rows, cols, bands = (*np.index_exp[window], slice(None), slice(None))[:3]
        stored = self.scene.read(rows, cols)
        values = np.empty((*stored.shape[:-1], len(self.shift)), np.float32)
        used = self.weights.any(axis=1)  # A bad band may hold NaN.
        weights = self.weights[used]
        with np.errstate(all="ignore"):  # No-data values may overflow; they are replaced below.
            for line, out in zip(stored, values, strict=True):
                out[...] = line[:, used].astype(np.float32) @ weights + self.shift
        values[~self.scene.valid(stored)] = np.nan
        return values[..., bands]


def match_bands(scene: Scene, sensor: Sensor, mean: Matrix, covariance: NDArray[Any]) -> Scene:
    """Return ``scene`` if it fits a run's sensor, or else a lazy view of it that does.

    ``mean`` and ``covariance`` are those of the stored spectra that the run was trained on.
    """
    bands, good_bands, wavelengths = sensor.bands, sensor.good_bands, sensor.wavelengths
    scale, offset = sensor.scale, sensor.offset
    needed = np.ones(bands, bool) if good_bands is None else np.asarray(good_bands, bool)
    centres = None if wavelengths is None else np.asarray(wavelengths, np.float64)
    same_bands = _has_same_bands(scene, bands, centres)
    match = None
    if not (same_bands and scene.usable_bands[needed].all()):
        match = _Match(scene, centres, needed, same_bands)
    mixing = np.diag(needed * 1.0) if match is None else match.straight_lines()
    # A band that is not read must not decide which pixels have data.
    sources = needed if match is None else match.used
    if (scene.usable_bands != sources).any():
        scene = replace(scene, good_bands=sources)

    run_scale, run_offset = (np.broadcast_to(np.asarray(x, float), bands) for x in (scale, offset))
    own = _Units(*(np.broadcast_to(x, len(mixing)) for x in (scene.scale, scene.offset)))
    run = _Units(np.where(needed & (run_scale != 0), run_scale, 1), run_offset * needed)
    expected, spectrum = np.asarray(mean, np.float64) * needed, _mean_spectrum(scene)
    if _must_convert(scene, mixing, own, run, spectrum, expected):
        notice(f"{scene.source}: its values are converted to the scale of the run's scene.")
    elif match is None:
        return scene
    else:
        own, run = (_Units(np.ones(count), np.zeros(count)) for count in mixing.shape)
    shift, error = np.zeros(bands), None
    if match is not None:
        stored = np.zeros((bands, bands)) if covariance is None else np.asarray(covariance, float)
        mixing, shift, error = match.estimate(
            expected * run.scale + run.offset,
            stored * np.outer(run.scale, run.scale),
            None if spectrum is None else spectrum * own.scale + own.offset,
        )
        error = run.scale[:, None] * error / run.scale
    weights, shift = _in_stored_values(mixing, shift, own, run)
    cube = _Resampled(scene, weights.astype(np.float32), shift.astype(np.float32), error)
    like_run: dict[str, Any] = {"scale": run_scale, "offset": run_offset, "good_bands": needed}
    return replace(scene, cube=cube, wavelengths=centres, nodata=None, **like_run)


def estimation_error(scene: Scene) -> Matrix | None:
    """Return the ``error`` of what ``match_bands`` gave, or None if it estimated no band."""
    return scene.cube.error if isinstance(scene.cube, _Resampled) else None


def scale_bands(scene: Scene, gains: Matrix) -> Scene:
    """Return a lazy view of the scene with each band's stored values multiplied by its gain."""
    weights = np.diag(gains * scene.usable_bands).astype(np.float32)
    cube = _Resampled(scene, weights, np.zeros(len(gains), np.float32))
    return replace(scene, cube=cube, nodata=None)


class _Units(NamedTuple):
    """By band: value = stored x scale + offset."""

    scale: Matrix
    offset: Matrix

    @property
    def are_declared(self) -> bool:
        return bool((self.scale != 1).any() or self.offset.any())


def _in_stored_values(
    weights: Matrix, shift: Matrix | float, own: _Units, run: _Units
) -> tuple[Matrix, Matrix]:
    """Turn a map between two scenes' values into one between what they store."""
    shifted = own.offset @ weights + shift - run.offset
    return own.scale[:, None] * weights / run.scale, shifted / run.scale


def _must_convert(
    scene: Scene, mixing: Matrix, own: _Units, run: _Units, mean: Matrix | None, expected: Matrix
) -> bool:
    """Whether the scenes store their values differently."""
    weights, shift = _in_stored_values(mixing, 0, own, run)
    converts = not (np.allclose(weights, mixing, rtol=1e-6) and np.allclose(shift, 0, atol=1e-9))
    if mean is None:
        return converts
    as_stored = _log_ratio(mean @ mixing, expected)
    converted = _log_ratio(mean @ weights + shift, expected)
    if converts and not (own.are_declared and run.are_declared) and abs(as_stored) < abs(converted):
        converts = False
        notice(
            f"{scene.source}: only one of it and the run's scene declares a scale factor, and "
            "their stored values are alike, so those are used as they are."
        )
    return converts


def _spacing(centres: NDArray[Any]) -> float:
    steps = np.diff(np.unique(centres))
    return float(np.median(steps)) if len(steps) else 1.0


def _has_same_bands(scene: Scene, bands: int, centres: NDArray[Any] | None) -> bool:
    if scene.shape[2] != bands or centres is None or scene.wavelengths is None:
        return scene.shape[2] == bands
    return bool(np.abs(scene.wavelengths - centres).max() <= SAME_BAND * _spacing(centres))


class _Match:
    """How a scene's good bands lie among those that a run needs. It refuses what is uncovered."""

    def __init__(
        self, scene: Scene, centres: Matrix | None, needed: NDArray[np.bool_], same_bands: bool
    ) -> None:
        counts = (
            f"{scene.source} has {scene.shape[2]} bands and the run was trained on {len(needed)}"
        )
        known = centres if centres is not None else scene.wavelengths
        if same_bands:
            own = wanted = np.arange(len(needed), dtype=float) if known is None else known
        elif centres is None or scene.wavelengths is None:
            lacking = "the run's scene had" if centres is None else "this one has"
            raise InputError(
                f"{counts}. They cannot be matched, as {lacking} no wavelengths. Use a scene with "
                "the same bands, give both files their wavelengths, or train on this scene."
            )
        else:
            own, wanted = scene.wavelengths.astype(np.float64), centres
        self.own, self.wanted, self.needed = own, wanted, needed
        self.gaps = np.abs(own[:, None] - wanted) / _spacing(wanted)
        is_near = (self.gaps.min(axis=1) <= REACH) & needed[self.gaps.argmin(axis=1)]
        self.used = scene.usable_bands & (needed if same_bands else is_near)
        self.gaps[~self.used] = np.inf
        if (uncovered := needed & (self.gaps.min(axis=0) > REACH)).any():
            span = f" (between {wanted[uncovered].min():.0f} and {wanted[uncovered].max():.0f} nm)"
            raise InputError(
                f"{counts}, but it has no good band near the run's bands {band_ranges(uncovered)}"
                f"{span * (known is not None)}. Train again with --drop-bands "
                f"{band_ranges(uncovered)}, or use a scene that covers them."
            )
        if same_bands:
            self.same = np.diag(self.used)
            notice(
                f"{scene.source}: bands {band_ranges(needed & ~self.used)} are bad here but were "
                "used in training, so they are estimated from the others."
            )
        else:
            nearest = np.arange(len(own))[:, None] == self.gaps.argmin(axis=0)
            self.same = nearest & (self.gaps <= SAME_BAND) & needed
            # Another sensor meets a few of the run's centres by chance, with different bands.
            if self.same.sum() < MOSTLY_SAME * min(needed.sum(), self.used.sum()):
                self.same[:] = False
            missing = int(needed.sum() - self.same.sum())
            notice(
                f"{counts}, so they are matched by wavelength: {self.same.sum()} are the same and "
                f"{missing} are estimated from the others."
            )

    def straight_lines(self) -> Matrix:
        """Return (the scene's bands, the run's bands) weights that interpolate."""
        weights = np.zeros(self.gaps.shape)
        weights[self.used] = interpolation(self.own[self.used], self.wanted) * self.needed
        return np.where(self.same.any(axis=0), self.same, weights)

    def estimate(
        self, mean: Matrix, covariance: Matrix, own_mean: Matrix | None
    ) -> tuple[Matrix, Matrix, Matrix]:
        """Return weights and a shift that copy or estimate each band, and their ``error``."""
        needed, used, is_same = self.needed, self.used, self.same.any(axis=1)
        trained = Spectra(self.wanted[needed], mean[needed], covariance[np.ix_(needed, needed)])
        seen = interpolation(trained.centres, self.own)
        seen[:, is_same] = np.eye(needed.sum())[:, self.same[is_same][:, needed].argmax(axis=1)]
        doubt = np.where(is_same, 0, np.maximum(1, 2 * self.gaps.min(axis=1)))
        weights, shift = np.zeros(self.gaps.shape), np.zeros(len(needed))
        weights[np.ix_(used, needed)], shift[needed] = estimator(
            trained, seen[:, used], doubt[used], None if own_mean is None else own_mean[used]
        )
        copied = self.same.any(axis=0)
        weights = np.where(copied, self.same, weights)
        error = np.zeros(covariance.shape)
        error[needed] = seen @ weights - np.eye(len(needed))[needed]
        return weights, np.where(copied, 0, shift), error * (1 if copied.any() else BETWEEN_BANDS)


def _mean_spectrum(scene: Scene) -> NDArray[np.float64] | None:
    try:
        sample = sample_scene(scene)
    except InputError:
        return None  # A scene without data gets an empty map; a damaged one fails when read.
    spectra = np.where(scene.usable_bands, sample.spectra, 0)
    return np.asarray(spectra.mean(axis=0, dtype=np.float64))


def _log_ratio(spectrum: NDArray[Any], expected: NDArray[Any]) -> float:
    sizes = np.abs(spectrum[expected != 0]).sum(), np.abs(expected).sum()
    return float(np.log(sizes[0] / sizes[1])) if all(sizes) else 0.0
