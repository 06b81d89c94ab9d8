"""Estimating one sensor's bands from another's, by how the bands varied together in training.

Straight lines between neighbouring bands do not serve: whitening magnifies their small errors
until the map is noise. So each spectrum is the most probable one, under a Gaussian with the
training scene's mean and covariance, that would give the bands that were measured.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo.scenes.features.spectra import Matrix, draw_sample
from capsule_zoo.scenes.scene import Scene

# A band between two known ones errs by about as much as a known band does when it is replaced by
# its neighbours. These weigh the part of that error that varies by pixel, and the constant part,
# which would shift every pixel alike. Both were chosen on Indian Pines with its bands altered.
PIXEL_ERROR = 0.3
CONSTANT_ERROR = 100.0
# The weight of a smooth prior, which decides whatever the covariance leaves open.
_SMOOTH = 1e-6
_JITTER = 1e-7


@dataclass(frozen=True)
class Spectra:
    """The band centres, mean and covariance of a training scene."""

    centres: Matrix
    mean: Matrix
    covariance: Matrix


def band_covariance(
    scene: Scene, train_mask: NDArray[np.bool_], *, inductive: bool, seed: int
) -> NDArray[np.float32]:
    """Return the covariance of the stored values that preprocessing is fitted to."""
    spectra = np.where(
        scene.usable_bands, draw_sample(scene, train_mask, inductive, seed).spectra, 0
    )
    centred = spectra - spectra.mean(axis=0, dtype=np.float64)
    return np.asarray(centred.T @ centred / len(centred), np.float32)


def interpolation(known: Matrix, wanted: Matrix) -> Matrix:
    """Return (known, wanted) weights of straight lines between band centres in any order."""
    order = np.argsort(known, kind="stable")
    position = np.interp(wanted, known[order], np.arange(len(known)))
    return np.asarray(np.maximum(0, 1 - np.abs(np.argsort(order)[:, None] - position)))


def estimator(
    trained: Spectra, seen: Matrix, doubt: Matrix, measured_mean: Matrix | None
) -> tuple[Matrix, Matrix]:
    """Return ``weights`` and ``shift``, for ``measured @ weights + shift``.

    Args:
        trained: The bands to estimate.
        seen: (trained, measured) weights that give each measured band from those.
        doubt: For each measured band, 0 if it is one of the trained ones, else 1 or more.
        measured_mean: The mean of the measured scene, if it has any data.
    """
    spread = np.sqrt(trained.covariance.diagonal() + (1e-3 * trained.mean) ** 2)
    gaps = np.abs(trained.centres[:, None] - trained.centres) / (np.ptp(trained.centres) or 1)
    prior = trained.covariance + _SMOOTH * np.outer(spread, spread) * np.exp(-gaps)
    measured = seen.T @ prior @ seen
    varying, constant = (doubt * (error @ seen) for error in _neighbour_errors(trained))

    def gain(error: Matrix) -> Matrix:
        floor = _JITTER * measured.diagonal() + np.finfo(np.float32).tiny
        return np.asarray(np.linalg.solve(measured + np.diag(error + floor), seen.T @ prior))

    expected = trained.mean @ seen
    centre = expected if measured_mean is None else measured_mean
    weights = gain(PIXEL_ERROR * varying)
    level = (centre - expected) @ gain(PIXEL_ERROR * varying + CONSTANT_ERROR * constant)
    return weights, trained.mean + level - centre @ weights


def _neighbour_errors(trained: Spectra) -> tuple[Matrix, Matrix]:
    """Return the variance and the squared mean of each band less the mean of its neighbours."""
    order = np.argsort(trained.centres, kind="stable")
    rank = np.argsort(order)
    residual = ndimage.correlate1d(np.eye(len(order)), [-0.5, 1, -0.5], 0, mode="mirror")[:, rank]
    variance = ((residual @ trained.covariance) * residual).sum(axis=1)
    # One band can happen to lie on the line between its neighbours; three in a row seldom do.
    bias = ndimage.maximum_filter1d((residual @ trained.mean) ** 2, 3)
    return variance[rank], bias[rank]
