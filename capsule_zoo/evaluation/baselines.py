"""What simple classifiers score on a split: position alone, two SVMs, LDA and a random forest."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage, sparse

from capsule_zoo._base.errors import notice
from capsule_zoo.evaluation.metrics import Score, score
from capsule_zoo.scenes.features.learners import fit_discriminant
from capsule_zoo.scenes.features.outliers import Fences, fit_fences
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask, draw_share
from capsule_zoo.scenes.windows import bounding_block, read_around

SVM_PENALTY = 100
SIGMA = 2.0
REACH = 8
TREES = 100
# A tree holds a value per node and class, so with many classes it gets fewer leaves.
TREE_VALUES = 100_000
MAX_TRAIN = 6_000
MAX_TEST = 20_000
_STRIP_BYTES = 32 << 20
_CHUNK = 1024
_WILD_WEIGHT = np.float32(1e-9)

Spectra = NDArray[np.float32]
Predictor = Callable[[NDArray[Any]], NDArray[Any]]
Learner = Callable[[NDArray[Any], NDArray[Any]], Predictor]


def nearest_labels(labels: NDArray[Any], known: Mask, asked: Mask) -> NDArray[Any]:
    """Return, for each ``asked`` pixel, the label of the Euclidean-nearest ``known`` one."""
    rows, cols = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return np.asarray(labels[rows[asked], cols[asked]])


class Baselines:
    """The classifiers of spectra. About so many ``known`` and ``tested`` pixels will be added."""

    def __init__(self, known: int, tested: int, seed: int) -> None:
        self.known, self.tested, self.seed = known, tested, seed % 2**64
        self.rng = np.random.default_rng(self.seed)
        self.parts: list[tuple[NDArray[Any], ...]] = []
        self.is_sample = False

    def add(self, scene: Scene, labels: NDArray[Any], known: Mask, test: Mask) -> None:
        """Read one scene's share of the pixels."""
        fitted, asked, count = known.copy(), test.copy(), int(test.sum())
        if self.known > MAX_TRAIN and known.any():
            fitted[known] = draw_share(labels[known], MAX_TRAIN / self.known, self.rng)
        if self.tested > MAX_TEST:
            asked[test] = self.rng.permutation(count) < MAX_TEST * count / self.tested
        both = fitted | asked
        self.is_sample |= not np.array_equal(both, known | test)
        if both.any():
            fences = draw_sample(replace(scene, labels=labels), known, False, self.seed).fences
            self.parts.append((labels[both], fitted[both], *read_spectra(scene, both, fences)))

    def score(self, class_names: Mapping[int, str]) -> dict[str, Score]:
        """Fit and score each. One that fails is left out, with a notice."""
        labels, trains, plain, smoothed = map(np.concatenate, zip(*self.parts, strict=True))
        self.parts.clear()
        fitted, asked = int(trains.sum()), int((~trains).sum())
        if self.is_sample:
            notice(
                f"The spectral baselines use a sample: {fitted:,} of {self.known:,} training "
                f"pixels and {asked:,} of {self.tested:,} test pixels."
            )
        scores = {}
        for name, spectra, fit in (
            ("svm", plain, fit_svm),
            ("smoothed_svm", smoothed, fit_svm),
            ("lda", plain, fit_lda),
            ("random_forest", plain, fit_forest),
        ):
            try:
                predicted = classify(fit, spectra[trains], labels[trains], spectra[~trains])
            except Exception as error:
                notice(f"The baseline {name} is left out, as it failed ({error!r}).")
                continue
            scores[name] = score(labels[~trains], predicted, class_names)
            scores[name] |= {"training_samples": fitted, "subsampled": self.is_sample}
        return scores


def read_spectra(scene: Scene, wanted: Mask, fences: Fences) -> tuple[Spectra, Spectra]:
    """Return the good bands of some pixels that have data, as stored and smoothed by a Gaussian.

    The scene is read a strip at a time, and only the wanted pixels are smoothed. A wild pixel
    counts only where it has no other kind of neighbour.
    """
    bell = np.exp(-(np.arange(-REACH, REACH + 1, dtype=np.float32) ** 2) / (2 * SIGMA**2))
    kernel = np.outer(bell, bell)
    plain, smoothed = [], []
    for rows in scene.strips(_STRIP_BYTES):
        if (block := bounding_block((rows, slice(0, scene.shape[1])), wanted)) is None:
            continue
        values = read_around(scene, block, REACH).compress(scene.usable_bands, axis=2)
        present = np.isfinite(values[..., 0])
        values[~present] = 0
        trust = present * np.where(fences.contain(values), np.float32(1), _WILD_WEIGHT)
        np.clip(values, fences.low, fences.high, out=values)
        plain.append(values[REACH:-REACH, REACH:-REACH][wanted[block]])
        for top, left in np.argwhere(wanted[block]).tolist():
            around = np.s_[top : top + len(bell), left : left + len(bell)]
            weights = kernel * trust[around]
            smoothed.append(np.tensordot(weights / weights.sum(), values[around]))
    return np.concatenate(plain), np.array(smoothed)


def classify(fit: Learner, train: Spectra, labels: NDArray[Any], test: Spectra) -> NDArray[Any]:
    """Fit a classifier on standardised bands and return its classes for ``test``."""
    tame = fit_fences(train, labels).contain(train)
    usual = train[tame] if tame.any() else train
    mean, spread = usual.mean(axis=0, dtype=np.float64), usual.std(axis=0, dtype=np.float64)
    # Smoothing leaves rounding noise in a constant band, which standardising would blow up.
    varies = spread > 1e-6 * np.abs(mean)
    ids, indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(ids) == 1 or not varies.any():
        return np.full(len(test), ids[sizes.argmax()])

    def standardised(spectra: Spectra) -> NDArray[Any]:
        return np.asarray((spectra - mean)[:, varies] / spread[varies])

    predict = fit(standardised(train), indices)
    chunks = (test[start : start + _CHUNK] for start in range(0, len(test), _CHUNK))
    return ids[np.concatenate([predict(standardised(chunk)) for chunk in chunks])]


def fit_lda(spectra: NDArray[Any], classes: NDArray[Any]) -> Predictor:
    """Linear discriminant analysis with Ledoit-Wolf shrinkage."""
    weights, biases = fit_discriminant(
        torch.tensor(spectra), torch.tensor(classes), classes.max() + 1
    )
    return lambda asked: (asked @ weights.numpy() + biases.numpy()).argmax(axis=1)


def fit_forest(spectra: NDArray[Any], classes: NDArray[Any]) -> Predictor:
    """A random forest with scikit-learn's defaults, in bounded memory."""
    from sklearn.ensemble import RandomForestClassifier

    count = int(classes.max()) + 1
    leaves = max(2, TREE_VALUES // count) if len(spectra) * count > TREE_VALUES else None
    forest = RandomForestClassifier(TREES, max_leaf_nodes=leaves, random_state=0)
    return cast(Predictor, forest.fit(spectra, classes).predict)


def fit_svm(spectra: NDArray[Any], classes: NDArray[Any]) -> Predictor:
    """A support vector machine with an RBF kernel."""
    from sklearn.svm import SVC

    return partial(_vote, SVC(C=SVM_PENALTY, gamma=1 / spectra.shape[1]).fit(spectra, classes))


def _vote(machine: Any, spectra: NDArray[Any]) -> NDArray[Any]:
    """Do what ``machine.predict`` does, but with the kernel as one matrix product."""
    from sklearn.metrics.pairwise import rbf_kernel

    kernel = rbf_kernel(machine.support_vectors_, spectra, gamma=machine.gamma)
    count = len(machine.classes_)
    starts = np.concatenate([[0], np.cumsum(machine.n_support_)])
    owners = np.repeat(np.arange(count), machine.n_support_)
    intercepts = np.split(machine.intercept_, np.cumsum(np.arange(count - 1, 1, -1)))
    votes = np.zeros((count, len(spectra)), np.int32)
    # Each class meets all later ones at once, so memory is linear in the classes.
    for first, intercept in enumerate(intercepts):
        own = slice(starts[first], starts[first + 1])
        later = np.arange(starts[first + 1], starts[-1])
        layout = machine.dual_coef_[first, later], (owners[later] - first - 1, later)
        against = sparse.csr_array(layout, shape=(len(intercept), len(kernel)))
        margins = machine.dual_coef_[first:, own] @ kernel[own] + against @ kernel
        margins += intercept[:, None]
        # scikit-learn reverses the sign when there are only two classes.
        first_wins = margins < 0 if count == 2 else margins > 0
        votes[first] += first_wins.sum(axis=0, dtype=np.int32)
        votes[first + 1 :] += ~first_wins
    return np.asarray(machine.classes_[votes.argmax(axis=0)])
