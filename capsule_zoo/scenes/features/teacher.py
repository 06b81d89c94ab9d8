"""Labels for unlabelled pixels, from simple classifiers weighed by cross-validation.

A network cannot tell from five labels a class which spatial scale to trust. Small classifiers at
each scale can, and the network learns it from their answers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from capsule_zoo.scenes.features.learners import Discriminant, KernelRidge
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.spectra import shuffle_blocks
from capsule_zoo.scenes.inference import tile_side
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask

MOST_TAUGHT = 20_000
MOST_TILES = 8
FOLDS = 5
MOST_PIXELS = 1200
# Neighbours are not independent, so cross-validation counts for at most this many pixels.
MOST_EVIDENCE = 100
# The weights start equal, with the force of this many pixels.
PRIOR_EVIDENCE = 3
LEAST_WEIGHT = 0.01
PLACE_REACH = 20.0
TEXTURE_GAIN = 1.0
NEAR = 0


@dataclass(frozen=True)
class Pixels:
    """Some pixels' (pixels, features) and their (pixels, 2) rows and columns."""

    features: Tensor
    places: Tensor

    def __getitem__(self, chosen: Tensor) -> "Pixels":
        return Pixels(self.features[chosen], self.places[chosen])


@dataclass(frozen=True)
class _Member:
    scale: int
    view: Callable[[Pixels], Tensor]
    learner: Callable[[Tensor, Tensor, Tensor], Discriminant | KernelRidge]
    uses_places: bool = False


@dataclass(frozen=True)
class Lesson:
    """What the teacher chose.

    Attributes:
        taught_pixels: How many unlabelled pixels it classified.
        scale_reaches: How far each scale's smoothing reaches, in pixels.
        scale_weights: Each scale's share in those classes.
    """

    taught_pixels: int
    scale_reaches: list[int]
    scale_weights: list[float]

    def describe(self) -> str:
        """Return it as a sentence."""
        shares = ", ".join(
            f"{weight:.0%} on "
            + (f"smoothing over {reach} pixels" if reach else "each pixel's own spectrum")
            for reach, weight in zip(self.scale_reaches, self.scale_weights, strict=True)
        )
        return (
            f"Cross-validation on the training labels put {shares}, and the network also learns "
            f"from {self.taught_pixels:,} other pixels classified that way."
        )


def choose_unlabelled(scene: Scene, train: Mask, seed: int) -> Mask:
    """Mark random pixels that have data and do not train, in a bounded number of tiles."""
    rng = np.random.default_rng(seed)
    chosen, tiles = np.zeros_like(train), 0
    for tile in shuffle_blocks(train, tile_side(scene), rng):
        chosen[tile] = scene.valid(scene.read(*tile)) & ~train[tile]
        tiles += chosen[tile].any()
        if tiles == MOST_TILES:
            break
    chosen[chosen] = rng.permutation(int(chosen.sum())) < MOST_TAUGHT
    return chosen


def teach_patches(patches: ScenePatches, preprocessor: Preprocessor, seed: int) -> Lesson:
    """Give classes to the unlabelled pixels among ``patches``."""
    pixels = Pixels(patches.read_centres(torch.arange(len(patches.places))), patches.places)
    known = torch.arange(len(patches.places)) < len(patches)
    scores, shares = teach(preprocessor, pixels[known], patches.labels.cpu(), pixels[~known], seed)
    patches.adopt_labels(scores.argmax(dim=1))
    settings = preprocessor.settings
    reaches = [sum(settings.smoothing[:passes]) for passes in settings.kept_passes]
    return Lesson(len(scores), reaches, [round(share, 2) for share in shares])


def teach(
    preprocessor: Preprocessor, known: Pixels, labels: Tensor, unknown: Pixels, seed: int
) -> tuple[Tensor, list[float]]:
    """Return class probabilities for the ``unknown`` pixels, and each scale's share in them."""
    rng = np.random.default_rng(seed)
    lots = torch.from_numpy(rng.exponential(size=len(labels))) * labels.bincount()[labels].sqrt()
    chosen = lots.argsort()[:MOST_PIXELS]
    known = known[chosen]
    ids, labels = labels[chosen].unique(return_inverse=True)
    folds = _folds(known.places, labels, rng)
    members = list(_members(preprocessor))
    fitted = [member.learner(member.view(known), labels, folds) for member in members]
    sharpness = [_sharpness(each.held_out[1], labels) for each in fitted]
    held_out = torch.stack([(s * f.held_out).softmax(-1) for s, f in zip(sharpness, fitted)])
    right = held_out[:, :, torch.arange(len(labels)), labels]
    anywhere = torch.tensor([not member.uses_places for member in members])
    near, far = _mixture(right[:, NEAR]), torch.zeros(len(members))
    far[anywhere] = _mixture(right[anywhere, 1])
    weights = far.lerp(near, _nearness(known.places, folds[NEAR], unknown.places)[:, None])
    total = torch.zeros(len(weights), int(ids.max()) + 1)
    shares = [0.0] * len(preprocessor.settings.kept_passes)
    for member, learner, sharp, weight in zip(members, fitted, sharpness, weights.T, strict=True):
        shares[member.scale] += float(weight.mean())
        wanted = weight > LEAST_WEIGHT
        scores = sharp * learner(member.view(unknown[wanted]))
        total[wanted.nonzero(), ids] += weight[wanted, None] * scores.softmax(dim=1)
    return total, shares[::-1]


def _members(preprocessor: Preprocessor) -> Iterator[_Member]:
    components, width = preprocessor.components, preprocessor.components + preprocessor.texture
    axes, spreads, _ = torch.linalg.svd(preprocessor.loadings.cpu(), full_matrices=False)
    bands, between = axes * spreads, axes * spreads.sqrt()
    clear = torch.diag(2**0.5 / preprocessor.noise.cpu())

    def view(pixels: Pixels, scale: int, metric: Tensor, more: int = 0) -> Tensor:
        own = pixels.features[:, scale * width :]
        extras = [TEXTURE_GAIN * own[:, components:width]] * (more > 0 and scale == 0) + [
            pixels.places.float()
        ] * (more > 1)
        return torch.cat([own[:, :components] @ metric, *extras], dim=1)

    for scale in range(len(preprocessor.settings.kept_passes)):
        seen = partial(view, scale=scale)
        yield _Member(scale, partial(seen, metric=bands), Discriminant)
        yield _Member(scale, partial(seen, metric=between), Discriminant)
        yield _Member(scale, partial(seen, metric=between), partial(KernelRidge, power=2))
        yield _Member(scale, partial(seen, metric=clear, more=1), partial(KernelRidge, power=1))
        placed = partial(KernelRidge, power=1, reach=PLACE_REACH)
        yield _Member(scale, partial(seen, metric=clear, more=2), placed, uses_places=True)


def _folds(places: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Return (2, pixels) fold numbers: dealt at random, and in strips that keep neighbours together."""
    folds = torch.zeros(2, len(labels), dtype=torch.long)
    for label in labels.unique():
        own = (labels == label).nonzero()[:, 0]
        centred = places[own].double() - places[own].double().mean(dim=0)
        along = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]
        numbers = torch.from_numpy(rng.permutation(FOLDS))[
            torch.arange(len(own)) * FOLDS // len(own)
        ]
        folds[0, own[rng.permutation(len(own))]] = numbers
        folds[1, own[along.argsort()]] = numbers
    return folds


def _sharpness(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the factor on held-out scores that makes their softmax fit the labels best."""
    best = scores.topk(2).values
    tries = 2 ** torch.arange(-3, 4.1, 0.5)
    factors = tries / ((best[:, 0] - best[:, 1]).median() + 1e-9)
    right = (factors[:, None, None] * scores).softmax(dim=-1)[:, torch.arange(len(labels)), labels]
    return factors[((right + 0.02).log().sum(dim=1) - (tries / 2).log().square() / 2).argmax()]


def _mixture(right: Tensor) -> Tensor:
    """Weigh members by the (members, pixels) probability that they gave the right class, by EM."""
    members, pixels = right.shape
    evidence = pixels * MOST_EVIDENCE / (pixels + MOST_EVIDENCE)
    weights = torch.ones(members)
    for _ in range(50):
        credit = weights[:, None] * (right + 0.01)
        weights = evidence * (credit / credit.sum(dim=0)).mean(dim=1) + PRIOR_EVIDENCE / members
    return weights / weights.sum()


def _nearness(known: Tensor, folds: Tensor, unknown: Tensor) -> Tensor:
    gaps = [KDTree(known[folds != k]).query(known[folds == k])[0] for k in folds.unique()]
    distances = KDTree(known).query(unknown)[0]
    held = np.sort(np.concatenate(gaps))
    return torch.from_numpy(
        np.minimum(1, 2 - 2 * np.searchsorted(held, distances / 2) / len(held))
    ).float()
