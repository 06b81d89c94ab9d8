"""Estimating one sensor's bands from another's, by how the bands varied together in training.

Straight lines between neighbouring bands do not serve: whitening magnifies their small errors
until the map is noise. So each spectrum is the most probable one, under a Gaussian with the
training scene's mean and covariance, that would give the bands that were measured.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo.scenes.features.spectra import Matrix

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


class BandMatch(NamedTuple):
    """How a scene's bands lie among a run's."""

    own: Matrix  # The centres of the scene's bands,
    wanted: Matrix  # and of the run's.
    used: NDArray[np.bool_]  # Which of the scene's are read,
    needed: NDArray[np.bool_]  # and which of the run's.
    same: NDArray[np.bool_]  # (own, wanted): the pairs that are one band.
    gaps: Matrix  # From each of the scene's to the run's nearest, in band spacings.


def estimate_bands(
    match: BandMatch, run_mean: Matrix, run_covariance: Matrix, own_mean: Matrix | None
) -> tuple[Matrix, Matrix, Matrix]:
    """Return weights and a shift that copy or estimate each band, and the error that they leave."""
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
