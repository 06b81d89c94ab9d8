"""Presenting another scene as a saved run expects it: the same bands, on the same scale."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.features.spectra import Matrix, sample_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.training_scene import Sensor

# In units of the run's usual band spacing: centres this near are the same band, and a band is
# estimated only from one that is at most this far away.
SAME_BAND = 0.05
REACH = 2.5
MOSTLY_SAME = 0.8
# A band between two known ones errs by about as much as a known band does when it is replaced by
# its neighbours. These weigh the part of that error that varies by pixel, and the constant part,
# which would shift every pixel alike. Both were chosen on Indian Pines with its bands altered.
PIXEL_ERROR = 0.3
CONSTANT_ERROR = 100.0
# Bands between the run's hold what its covariance cannot know, so they err more than it predicts.
BETWEEN_BANDS = 2.0
# The weight of a smooth prior, which decides whatever the covariance leaves open.
_SMOOTH = 1e-6
_JITTER = 1e-7


@dataclass(frozen=True, eq=False)
class MixedCube:
    """A cube of ``stored @ weights + shift``, computed as it is read, with NaN for no data.

    ``error`` takes a centred spectrum of the run's to the error to expect of its estimated bands.
    """

    scene: Scene
    weights: Matrix
    shift: Matrix | float = 0.0
    error: Matrix | None = None
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scene.shape[:2], self.weights.shape[1])

    def __getitem__(self, window: Any, /) -> NDArray[Any]:
        rows, cols, bands = (*np.index_exp[window], slice(None), slice(None))[:3]
        stored = self.scene.read(rows, cols)
        values = np.empty((*stored.shape[:-1], self.shape[2]), np.float32)
        used = self.weights.any(axis=1)  # A bad band may hold NaN.
        weights = self.weights[used].astype(np.float32)
        with np.errstate(all="ignore"):  # No-data values may overflow; they are replaced below.
            for line, out in zip(stored, values, strict=True):
                out[...] = line[:, used].astype(np.float32) @ weights + self.shift
        values[~self.scene.valid(stored)] = np.nan
        return values[..., bands]


class BandMatch(NamedTuple):
    """How a scene's bands lie among a run's."""

    own: Matrix  # The centres of the scene's bands,
    wanted: Matrix  # and of the run's.
    used: NDArray[np.bool_]  # Which of the scene's are read,
    needed: NDArray[np.bool_]  # and which of the run's.
    same: NDArray[np.bool_]  # (own, wanted): the pairs that are one band.
    gaps: Matrix  # From each of the scene's to the run's nearest, in band spacings.


class _Units(NamedTuple):
    """By band: value = stored x scale + offset."""

    scale: Matrix
    offset: Matrix

    @classmethod
    def from_header(cls, header: Scene | Sensor, used: NDArray[np.bool_]) -> "_Units":
        scale = np.where(used & np.not_equal(header.scale, 0), header.scale, 1.0)
        return cls(scale, np.where(used, header.offset, 0.0))

    @property
    def are_declared(self) -> bool:
        return bool((self.scale != 1).any() or self.offset.any())

    def convert(self, stored: Matrix) -> Matrix:
        return stored * self.scale + self.offset


def match_bands(scene: Scene, sensor: Sensor, mean: Matrix, covariance: NDArray[Any]) -> Scene:
    """Return ``scene`` if it fits a run's sensor, or else a lazy view of it that does.

    ``mean`` and ``covariance`` are those of the stored spectra that the run was trained on.
    """
    needed = np.array(sensor.good_bands or [True] * sensor.bands)
    match = _pair_bands(scene, sensor, needed)
    if (scene.usable_bands != match.used).any():
        # A band that is not read must not decide which pixels have data.
        scene = replace(scene, good_bands=match.used)
    own, run = _Units.from_header(scene, match.used), _Units.from_header(sensor, needed)
    if own.are_declared != run.are_declared and _has_lost_scale(scene, own, run, mean, needed):
        notice(
            f"{scene.source}: only one of it and the run's scene declares a scale factor, and "
            "their stored values are alike, so those are used as they are."
        )
        own, run = (_Units(np.ones(count), np.zeros(count)) for count in match.same.shape)
    if np.array_equal(match.same, np.diag(needed)) and np.allclose(own, run, rtol=1e-6, atol=0):
        return scene
    weights, shift, error = match.same * 1.0, np.zeros(sensor.bands), None
    if match.same.sum() < needed.sum():
        declared = covariance * np.outer(run.scale, run.scale)
        spectra = sample_spectra(scene)
        own_mean = own.convert(spectra.mean(axis=0)) if len(spectra) else None
        weights, shift, error = estimate_bands(match, run.convert(mean), declared, own_mean)
        error = run.scale[:, None] * error / run.scale
    shift = (own.offset @ weights + shift - run.offset) / run.scale
    cube = MixedCube(scene, own.scale[:, None] * weights / run.scale, shift, error)
    centres = None if sensor.wavelengths is None else np.array(sensor.wavelengths)
    like_run: dict[str, Any] = {"wavelengths": centres, "good_bands": needed, **run._asdict()}
    return replace(scene, cube=cube, nodata=None, **like_run)


def sample_spectra(scene: Scene) -> Matrix:
    """Return some of the scene's spectra, with 0 in its bad bands."""
    try:
        return np.where(scene.usable_bands, sample_scene(scene).spectra, 0).astype(np.float64)
    except InputError:  # A scene without data gets an empty map; a damaged one fails when read.
        return np.zeros((0, scene.shape[2]))


def _has_lost_scale(
    scene: Scene, own: _Units, run: _Units, run_mean: Matrix, needed: NDArray[np.bool_]
) -> bool:
    """Whether the scenes' values are nearer in size as stored than as declared."""
    spectra = sample_spectra(scene)
    if not spectra.any():
        return False

    def measure_gap(first: Matrix, second: Matrix) -> float:
        return abs(np.log(np.abs(first[scene.usable_bands]).mean() / np.abs(second[needed]).mean()))

    mean = spectra.mean(axis=0)
    return measure_gap(mean, run_mean) < measure_gap(own.convert(mean), run.convert(run_mean))


def _pair_bands(scene: Scene, sensor: Sensor, needed: NDArray[np.bool_]) -> BandMatch:
    """Lay the scene's good bands among those that a run needs, and refuse what is uncovered."""
    counts = f"{scene.source} has {scene.shape[2]} bands and the run was trained on {sensor.bands}"
    known = [np.asarray(x, float) for x in (scene.wavelengths, sensor.wavelengths) if x is not None]
    if len(known) < 2 and scene.shape[2] != sensor.bands:
        lacking = "the run's scene had" if sensor.wavelengths is None else "this one has"
        raise InputError(
            f"{counts}. They cannot be matched, as {lacking} no wavelengths. Use a scene with "
            "the same bands, give both files their wavelengths, or train on this scene."
        )
    own, wanted = (known[0], known[-1]) if known else (np.arange(float(sensor.bands)),) * 2
    steps = np.diff(np.unique(wanted))
    gaps = np.abs(own[:, None] - wanted) / (np.median(steps) if len(steps) else 1)
    is_same_sensor = len(own) == len(wanted) and gaps.diagonal().max() <= SAME_BAND
    is_near = (gaps.min(axis=1) <= REACH) & needed[gaps.argmin(axis=1)]
    used = scene.usable_bands & (needed if is_same_sensor else is_near)
    gaps[~used] = np.inf
    if (uncovered := needed & (gaps.min(axis=0) > REACH)).any():
        span = f" (between {wanted[uncovered].min():.0f} and {wanted[uncovered].max():.0f} nm)"
        raise InputError(
            f"{counts}, but it has no good band near the run's bands {band_ranges(uncovered)}"
            f"{span if known else ''}. Train again with --drop-bands {band_ranges(uncovered)}, or "
            "use a scene that covers them."
        )
    if is_same_sensor:
        same = np.diag(used)
        if (bad := needed & ~used).any():
            notice(f"{scene.source}: bands {band_ranges(bad)} are bad here, so they are estimated.")
    else:
        same = (np.arange(len(own))[:, None] == gaps.argmin(axis=0)) & (gaps <= SAME_BAND) & needed
        # Another sensor meets a few of the run's centres by chance, with different bands.
        same &= same.sum() >= MOSTLY_SAME * min(needed.sum(), used.sum())
        notice(
            f"{counts}, so they are matched by wavelength: {same.sum()} are the same and "
            f"{needed.sum() - same.sum()} are estimated from the others."
        )
    return BandMatch(own, wanted, used, needed, same, gaps.min(axis=1))


def estimate_bands(
    match: BandMatch, run_mean: Matrix, run_covariance: Matrix, own_mean: Matrix | None
) -> tuple[Matrix, Matrix, Matrix]:
    """Return weights and a shift that copy or estimate each band, and the error that they leave.

    Straight lines between neighbouring bands do not serve: whitening magnifies their small errors
    until the map is noise. So each spectrum is the most probable one, under a Gaussian with the
    training scene's mean and covariance, that would give the bands that were measured.
    """
    used, needed, copied = match.used, match.needed, match.same.any(axis=0)
    centres, mean = match.wanted[needed], run_mean[needed]
    covariance, same = run_covariance[np.ix_(needed, needed)], match.same[np.ix_(used, needed)]
    is_same = same.any(axis=1)
    # (needed, used): what gives each measured band from the run's.
    seen = np.where(
        is_same, same.T / same.sum(axis=1).clip(1), _interpolate(centres, match.own[used])
    )
    doubt = np.where(is_same, 0, np.maximum(1, 2 * match.gaps[used]))
    varying, constant = (doubt * (e @ seen) for e in _measure_bends(centres, mean, covariance))
    spread = np.sqrt(covariance.diagonal() + (1e-3 * mean) ** 2)
    distances = np.abs(centres[:, None] - centres) / (np.ptp(centres) or 1)
    prior = covariance + _SMOOTH * np.outer(spread, spread) * np.exp(-distances)
    measured = seen.T @ prior @ seen

    def solve_gain(error: Matrix) -> Matrix:
        floor = _JITTER * measured.diagonal() + np.finfo(np.float32).tiny
        return np.linalg.solve(measured + np.diag(error + floor), seen.T @ prior)

    centre = mean @ seen if own_mean is None else own_mean[used]
    gain = solve_gain(PIXEL_ERROR * varying)
    level = (centre - mean @ seen) @ solve_gain(PIXEL_ERROR * varying + CONSTANT_ERROR * constant)
    weights, shift = np.zeros(match.same.shape), np.zeros(len(needed))
    weights[np.ix_(used, needed)], shift[needed] = gain, mean + level - centre @ gain
    weights[:, copied], shift[copied] = match.same[:, copied], 0
    error = np.zeros(run_covariance.shape)
    error[needed] = seen @ weights[used] - np.eye(len(needed))[needed]
    return weights, shift, error * (1 if copied.any() else BETWEEN_BANDS)


def _interpolate(known: Matrix, wanted: Matrix) -> Matrix:
    """Return (known, wanted) weights of straight lines between band centres in any order."""
    order = np.argsort(known, kind="stable")
    position = np.interp(wanted, known[order], np.arange(len(known)))
    return np.maximum(0, 1 - np.abs(np.argsort(order)[:, None] - position))


def _measure_bends(centres: Matrix, mean: Matrix, covariance: Matrix) -> tuple[Matrix, Matrix]:
    """Return the variance and the squared mean of each band less the mean of its neighbours."""
    rank = np.argsort(np.argsort(centres, kind="stable"))
    residual = ndimage.correlate1d(np.eye(len(rank)), [-0.5, 1, -0.5], 0, mode="mirror")[:, rank]
    variance = ((residual @ covariance) * residual).sum(axis=1)
    # One band can happen to lie on the line between its neighbours; three in a row seldom do.
    bias = ndimage.maximum_filter1d((residual @ mean) ** 2, 3)
    return variance[rank], bias[rank]
