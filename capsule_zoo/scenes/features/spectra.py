"""Sample a scene's spectra and fit a linear reduction to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.features.outliers import Fences, fit_fences
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import Block, blocks, bounding_block, read_values

SAMPLE_PIXELS = 40_000
SAMPLE_SIDE = 24
# Directions with less of the variance than this hold only float32 rounding.
VARIANCE_FLOOR = 1e-9
# Noise can be told from signal in one direction for about this many spectra.
SPECTRA_PER_DIRECTION = 10

Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Sample:
    """Some of a scene's pixels, none of them wild.

    Attributes:
        spectra: (pixels, bands).
        places: (pixels, 2): the row and column of each.
        pairs: (pairs, 2): the indices of those that are neighbours.
        fences: Of the good bands: what told the wild pixels from these.
    """

    spectra: NDArray[np.float32]
    places: NDArray[np.intp]
    pairs: NDArray[np.intp]
    fences: Fences

    def differences(self, values: NDArray[Any]) -> Matrix:
        """Return the change in per-pixel ``values`` across each pair of neighbours."""
        return np.asarray(values[self.pairs[:, 0]] - values[self.pairs[:, 1]])

    def measure_covariance(self, usable: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Return the covariance of the spectra, with 0 for the bands that are not ``usable``."""
        covariance = np.cov(np.where(usable, self.spectra, 0), rowvar=False, bias=True)
        return np.atleast_2d(covariance).astype(np.float32)


def join_samples(samples: Sequence[Sample]) -> Sample:
    """Return the samples of several scenes as one, in which neighbours share a scene."""
    starts = np.cumsum([0, *(len(sample.spectra) for sample in samples)])
    return Sample(
        np.concatenate([sample.spectra for sample in samples]),
        np.concatenate([sample.places for sample in samples]),
        np.concatenate([sample.pairs + starts[k] for k, sample in enumerate(samples)]),
        samples[0].fences,
    )


def shuffle_blocks(train: NDArray[np.bool_], side: int, rng: np.random.Generator) -> list[Block]:
    """Return a scene's blocks in random order, with training pixels in every other one.

    A small labelled area of a large scene is then well represented among the first few.
    """
    grid = list(blocks(len(train), train.shape[1], side))
    trained = np.array([train[block].any() for block in grid])
    turn = np.empty(len(grid))
    for kind in (trained, ~trained):
        turn[kind] = rng.permutation(int(kind.sum()))
    return [grid[index] for index in np.argsort(turn, kind="stable")]


def draw_sample(
    scene: Scene, train_mask: NDArray[np.bool_], inductive: bool, seed: int, most: int | None = None
) -> Sample:
    """Read random blocks until there are ``most`` spectra (``SAMPLE_PIXELS``), or no more.

    With ``inductive`` only training pixels are kept. Their labels serve only to
    keep a rare class from being taken for wild pixels.
    """
    spectra, places, count = [], [], 0
    for whole in shuffle_blocks(train_mask, SAMPLE_SIDE, np.random.default_rng(seed)):
        block = bounding_block(whole, train_mask) if inductive else whole
        if block is None:
            continue
        values = read_values(scene, block)
        keep = np.isfinite(values[..., scene.usable_bands]).all(axis=-1)
        if inductive:
            keep &= train_mask[block]
        spectra.append(values[keep])
        places.append(np.argwhere(keep) + np.array([block[0].start, block[1].start]))
        count += len(places[-1])
        if count >= (most or SAMPLE_PIXELS):
            break
    if not count:
        which = "training pixel" if inductive else "pixel"
        raise InputError(
            f"{scene.source}: no {which} has data in every good band. Check the no-data value, "
            "and leave out empty bands with --drop-bands."
        )
    found, where = np.concatenate(spectra), np.concatenate(places)
    good, pixels = found[:, scene.usable_bands], tuple(where.T)
    labels = np.zeros(count) if scene.labels is None else scene.labels[pixels] * train_mask[pixels]
    fences = fit_fences(good, labels)
    tame = fences.contain(good)
    if 2 * tame.sum() < count:  # What most pixels show is no outlier.
        tame[:] = True
    pairs = _neighbours(where[tame], inductive)
    pairs = pairs[~_is_fill(good[tame])[pairs].any(axis=1)]
    return Sample(found[tame], where[tame], pairs, fences)


def sample_scene(scene: Scene) -> Sample:
    """Return ``draw_sample`` of a scene that has no training pixels."""
    return draw_sample(scene, np.zeros(scene.shape[:2], bool), False, 0)


def _is_fill(spectra: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Find undeclared no-data, one value in every band, which would pass for noiseless ground."""
    return np.asarray((spectra == spectra[:, :1]).all(axis=1) & (spectra.shape[1] > 1))


def _neighbours(places: NDArray[Any], scattered: bool) -> NDArray[np.intp]:
    """Pair pixels that share a side or, if they are ``scattered``, each with its two nearest."""
    from scipy.spatial import KDTree

    tree = KDTree(places)
    if not scattered:
        return np.asarray(tree.query_pairs(1, output_type="ndarray"), dtype=np.intp)
    nearest = tree.query(places, k=[2, 3])[1]
    pairs = np.column_stack([np.arange(len(places)).repeat(2), nearest.ravel()])
    return pairs[pairs[:, 1] < len(places)]


def principal_axes(standard: Matrix) -> Matrix:
    """Return (bands, rank) axes along which centred spectra have unit variance, widest first."""
    variances, axes = np.linalg.eigh(standard.T @ standard / len(standard))
    keep = np.flatnonzero(variances > VARIANCE_FLOOR * variances[-1])[::-1]
    return np.asarray(axes[:, keep] / np.sqrt(variances[keep]))


def smoothest_axes(standard: Matrix, sample: Sample, wanted: int) -> Matrix:
    """Return whitening axes ordered by how little neighbours differ along them.

    This is the minimum noise fraction transform, with the noise estimated from neighbours.
    """
    axes = principal_axes(standard)[:, : max(wanted, len(standard) // SPECTRA_PER_DIRECTION)]
    if not len(sample.pairs):
        return axes
    steps = sample.differences(standard @ axes)
    return np.asarray(axes @ np.linalg.eigh(steps.T @ steps)[1])


def widest_after(standard: Matrix, axes: Matrix, kept: int) -> Matrix:
    """Keep the first whitening axes, and turn the others so that the widest come first."""
    rest = axes[:, kept:]
    loadings = rest.T @ (standard.T @ standard)
    return np.hstack([axes[:, :kept], rest @ np.linalg.svd(loadings, full_matrices=False)[0]])


def noise(components: Matrix, sample: Sample) -> Matrix:
    """Return the root mean square step between neighbours in each component."""
    if not len(sample.pairs):
        return np.ones(components.shape[1])
    # The floor serves synthetic scenes without noise, where most neighbours are equal.
    return np.asarray(np.maximum(np.sqrt(np.mean(sample.differences(components) ** 2, 0)), 1e-2))


def edge_gain(components: Matrix, sample: Sample) -> Matrix:
    """Return factors that put all components' noise on one scale, and the median step at 1."""
    gain = 1 / noise(components, sample)
    steps = np.linalg.norm(sample.differences(components) * gain, axis=1)
    return np.asarray(gain / max(float(np.median(steps)), 1e-1)) if len(steps) else gain
