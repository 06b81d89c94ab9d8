"""Presenting another scene as a saved run expects it: the same bands, on the same scale."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.features.spectra import Matrix, sample_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.band_estimation import BandMatch, estimate_bands
from capsule_zoo.scenes.transfer.training_scene import Sensor

# In units of the run's usual band spacing: centres this near are the same band, and a band is
# estimated only from one that is at most this far away.
SAME_BAND = 0.05
REACH = 2.5
MOSTLY_SAME = 0.8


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
