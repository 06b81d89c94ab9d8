"""Small classifiers at every scale, weighed by cross-validation on the training pixels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.scenes.features.learners import Discriminant, KernelRidge
from capsule_zoo.scenes.features.preprocessing import Preprocessor

FOLDS = 5
MOST_PIXELS = 1200
# Neighbours are not independent, so cross-validation counts for at most this many pixels.
MOST_EVIDENCE = 100
# The weights start equal, with the force of this many pixels.
PRIOR_EVIDENCE = 3
# A class's own errors then count for at most this many of its pixels, each with this force.
MOST_CLASS_EVIDENCE = 20
CLASS_FORCE = 3.0
LEAST_WEIGHT = 0.005
# One member follows single labels less closely, for mixed pixels and new ground.
CAUTIOUS_RIDGE = 0.1
# Over about this many pixels, a member that knows places lets a label count for more.
PLACE_REACH = 20.0
# The ways of dividing a class into folds: at random, into strips of neighbours, into whole regions.
SCATTERED, STRIPS, REGIONS = 0, 1, 2


@dataclass(frozen=True)
class Pixels:
    """Some pixels' (pixels, features), and their (pixels, 2) rows and columns."""

    features: Tensor
    places: Tensor

    def __getitem__(self, chosen: Tensor) -> "Pixels":
        return Pixels(self.features[chosen], self.places[chosen])


@dataclass(frozen=True)
class UnreadPixels:
    """Pixels whose features are read only for the indices that are chosen, as they may be many."""

    read: Callable[[Tensor], Tensor]
    places: Tensor

    def __getitem__(self, chosen: Tensor) -> Pixels:
        return Pixels(self.read(chosen), self.places[chosen])


@dataclass(frozen=True)
class Member:
    """A learner, and what it sees: one scale's channels times ``metric``, and maybe the places."""

    scale: int
    learner: Callable[[Tensor, Tensor, Tensor], Discriminant | KernelRidge]
    metric: Tensor
    sees_places: bool = False

    def view(self, pixels: Pixels) -> Tensor:
        """Return the points that its learner takes."""
        start = self.scale * len(self.metric)
        points = pixels.features[:, start : start + len(self.metric)] @ self.metric
        return torch.cat([points, pixels.places.float()], dim=1) if self.sees_places else points


@dataclass(frozen=True)
class HeldOut:
    """The training pixels that a committee was fitted on, and its answers when each was held out.

    Attributes:
        indices: Among all the training pixels.
        regions: Numbers that are equal for connected pixels of one class.
        folds: (ways, pixels).
        probabilities: (ways, pixels, classes).
        even: Likewise, if all members that see no places weighed the same.
    """

    indices: Tensor
    labels: Tensor
    places: Tensor
    regions: Tensor
    folds: Tensor
    probabilities: Tensor
    even: Tensor


@dataclass(frozen=True)
class Verdict:
    """A committee's (pixels, classes) ``probabilities``, and each member's mean weight in them.

    ``vote_evenly`` classifies any pixels in the manner of ``HeldOut.even``.
    """

    classes: Tensor
    probabilities: Tensor
    weights: Tensor
    held_out: HeldOut
    vote_evenly: Callable[[Pixels], Tensor]


def list_members(preprocessor: Preprocessor, scales: int) -> Iterator[Member]:
    """Yield the members of each scale, the widest first, as the features are laid out."""
    axes, spreads, _ = torch.linalg.svd(preprocessor.loadings.cpu(), full_matrices=False)
    texture = torch.eye(preprocessor.texture)
    as_bands = torch.block_diag(axes * spreads, texture[:, :0])
    half_whitened = torch.block_diag(axes * spreads.sqrt(), texture[:, :0])
    for scale in range(scales):
        # Only at the widest scale is roughness averaged over enough pixels to go by.
        over_noise = torch.block_diag(
            preprocessor.noise.cpu().reciprocal().diag(), texture * (scale == 0)
        )
        yield Member(scale, Discriminant, as_bands)
        yield Member(scale, Discriminant, half_whitened)
        yield Member(scale, partial(KernelRidge, ridge=CAUTIOUS_RIDGE), as_bands)
        yield Member(scale, partial(KernelRidge, power=1), over_noise)
        yield Member(scale, KernelRidge, over_noise)
        yield Member(scale, partial(KernelRidge, reach=PLACE_REACH), over_noise, sees_places=True)


def vote(
    members: list[Member], known: Pixels | UnreadPixels, labels: Tensor, asked: Pixels, seed: int
) -> Verdict:
    """Fit the members to the ``known`` pixels, and classify the ``asked`` ones.

    Near training pixels, the weights come from scattered folds, which measure filling in. Further
    away the strips count too, which measure new ground, and members that see places are left out.
    """
    rng, sizes = np.random.default_rng(seed), labels.bincount()
    lots = torch.from_numpy(rng.exponential(size=len(labels))) * sizes[labels].sqrt()
    chosen = lots.argsort()[:MOST_PIXELS]
    known, regions = known[chosen], _find_regions(known.places, labels)[chosen]
    classes, labels, sampled = labels[chosen].unique(return_inverse=True, return_counts=True)
    folds = _deal_folds(known.places, labels, rng)
    folds = torch.cat([folds, _deal_regions(regions, labels, folds[STRIPS], rng)[None]])
    fitted = [member.learner(member.view(known), labels, folds) for member in members]
    held_out = torch.stack([learner.held_out for learner in fitted])
    sharpness = torch.stack([_fit_sharpness(scores[STRIPS], labels) for scores in held_out])
    held_out = (sharpness.view(-1, 1, 1, 1) * held_out).softmax(dim=-1)

    placeless = torch.tensor([not member.sees_places for member in members])
    finest = torch.tensor([member.scale == members[-1].scale for member in members])
    near = _fit_weights(held_out[:, [SCATTERED]], labels, finest)
    far = torch.zeros_like(near)
    far[placeless] = _fit_weights(held_out[placeless, :REGIONS], labels, finest[placeless])
    nearness = _measure_nearness(known.places, folds[SCATTERED], asked.places)

    def ask(index: int, pixels: Pixels) -> Tensor:
        return (sharpness[index] * fitted[index](members[index].view(pixels))).softmax(dim=1)

    def restore_shares(answers: Tensor) -> Tensor:  # The sample favoured small classes.
        return F.normalize(answers * (sizes[classes] / sampled), p=1, dim=-1)

    def vote_evenly(pixels: Pixels) -> Tensor:
        voters = placeless.nonzero()[:, 0].tolist()
        return restore_shares(torch.stack([ask(index, pixels) for index in voters]).sum(dim=0))

    total = torch.zeros(len(nearness), len(classes))
    for index in range(len(members)):
        weights = far[index].lerp(near[index], nearness[:, None])
        heard = weights.amax(dim=1) > LEAST_WEIGHT
        total[heard] += weights[heard] * ask(index, asked[heard])
    answers = restore_shares(torch.einsum("mwpc,wmc->wpc", held_out, torch.stack([near, far, far])))
    even = restore_shares(held_out[placeless].sum(dim=0))
    held = HeldOut(chosen, labels, known.places, regions, folds, answers, even)
    mean_weights = far.lerp(near, nearness.mean()).mean(dim=1)
    return Verdict(classes, restore_shares(total), mean_weights, held, vote_evenly)


def _deal_folds(places: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Return (2, pixels) fold numbers, ``SCATTERED`` and in ``STRIPS`` across each class."""
    folds = torch.zeros(2, len(labels), dtype=torch.long)
    for label in labels.unique():
        own = (labels == label).nonzero()[:, 0]
        centred = places[own] - places[own].double().mean(dim=0)
        along = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]
        numbers = torch.from_numpy(rng.permutation(FOLDS)[np.arange(len(own)) * FOLDS // len(own)])
        folds[SCATTERED, own[rng.permutation(len(own))]] = numbers
        folds[STRIPS, own[along.argsort()]] = numbers
    return folds


def _find_regions(places: Tensor, labels: Tensor) -> Tensor:
    """Number the groups of pixels that touch and share a class."""
    width = int(places[:, 1].max()) + 2
    keys = (places[:, 0] * width + places[:, 1]).numpy()
    order, classes, regions = keys.argsort(), labels.numpy(), np.arange(len(keys))
    for step in (1, width - 1, width, width + 1):  # One at a time, to save memory.
        met = order[np.searchsorted(keys, keys + step, sorter=order) % len(keys)]
        touches = (keys[met] == keys + step) & (classes[met] == classes)
        pairs = regions[touches], regions[met[touches]]
        graph = sparse.coo_array((touches[touches], pairs), shape=[len(keys)] * 2)
        regions = connected_components(graph, directed=False)[1][regions]
    return torch.from_numpy(regions).long()


def _deal_regions(
    regions: Tensor, labels: Tensor, strips: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return folds of whole regions, the largest dealt first. A class of one keeps its strips."""
    folds = strips.clone()
    for label in labels.unique():
        own = labels == label
        _, numbers, sizes = regions[own].unique(return_inverse=True, return_counts=True)
        if len(sizes) > 1:
            turns = np.argsort(np.argsort(rng.random(len(sizes)) - sizes.numpy()))
            folds[own] = torch.from_numpy((turns + rng.integers(FOLDS)) % FOLDS)[numbers]
    return folds


def _fit_sharpness(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the factor on held-out scores under which their softmax fits the labels best."""
    first, second = scores.topk(2).values.T
    leads = 2 ** torch.arange(-3, 4.1, 0.5)
    factors = leads / ((first - second).median() + 1e-9)
    right = (factors[:, None, None] * scores).softmax(dim=-1)[:, torch.arange(len(labels)), labels]
    # No one error may cost much, and with few labels the usual lead stays near 2.
    return factors[((right + 0.02).log().sum(dim=1) - (leads / 2).log().square() / 2).argmax()]


def _fit_weights(held_out: Tensor, labels: Tensor, finest: Tensor) -> Tensor:
    """Return (members, classes) weights from (members, ways, pixels, classes) probabilities.

    One mixture is fitted to all classes, by EM. Each class then starts half from that and half from
    the ``finest`` members, so that fields cannot outvote a thin one, and follows its errors.
    """
    members, _, pixels, _ = held_out.shape
    right = held_out[:, :, torch.arange(pixels), labels].flatten(1)
    evidence = pixels * MOST_EVIDENCE / (pixels + MOST_EVIDENCE)
    weights = torch.ones(members)
    for _ in range(50):
        credit = weights[:, None] * (right + 0.01)
        weights = evidence * (credit / credit.sum(dim=0)).mean(dim=1) + PRIOR_EVIDENCE / members
    start = weights / weights.sum() + finest / finest.sum()
    errors = (held_out - F.one_hot(labels)).square().sum(dim=2).mean(dim=1)
    errors *= MOST_CLASS_EVIDENCE / (MOST_CLASS_EVIDENCE + labels.bincount())
    return (start.log()[:, None] - CLASS_FORCE * errors).softmax(dim=0)


def _measure_nearness(known: Tensor, folds: Tensor, asked: Tensor) -> Tensor:
    """Return 1 up to twice the median gap that the folds bridged, and 0 from twice the widest."""
    gaps = [KDTree(known[folds != fold]).query(known[folds == fold])[0] for fold in folds.unique()]
    bridged = np.sort(np.concatenate(gaps))
    rank = np.searchsorted(bridged, KDTree(known).query(asked)[0] / 2) / len(bridged)
    return torch.from_numpy(np.minimum(1, 2 - 2 * rank)).float()
