"""How unlike every training pixel a pixel is.

Features are whitened by their spread within classes. Two pixels are then as far apart as their
directions from the scene's mean, and as the logarithms of their distances from it. So a class that
lies far out and varies much is held to the same limit as a dull one.
"""

import torch
from torch import Tensor

from capsule_zoo.scenes.features.committee import STRIPS, HeldOut
from capsule_zoo.scenes.features.learners import pool_classes

# The share of held-out training pixels that lie within the limit.
FAMILIAR_SHARE = 0.95
# Smoothing gives a field's pixels one error between them, so a few fields understate the spread.
# It is raised by what a mean of 16 pixels leaves of the squared step between neighbours.
NOISE_LEFT = 1 / 32
# Smaller distances than this are rounding.
LEAST_DISTANCE = 0.01
_CHUNK = 1024


def fit_whitening(points: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """Return the matrix under which classes have at most unit variance in every direction."""
    covariance = pool_classes(points, labels, int(labels.max()) + 1)[1]
    variances, axes = torch.linalg.eigh(covariance + NOISE_LEFT * noise.square().diag())
    return (axes / variances.sqrt()).float()


def embed(points: Tensor, whitening: Tensor) -> Tensor:
    """Return the points in the space in which distances are taken."""
    white = points @ whitening
    # Within a class's own spread of the mean, a direction says nothing.
    length = (white.square().sum(dim=1, keepdim=True) + len(whitening)).sqrt()
    return torch.cat([white / length, length.log() / 2], dim=1)


def measure_distance(embedded: Tensor, references: Tensor) -> Tensor:
    """Return each point's distance from the nearest reference."""
    centre = references.mean(dim=0)
    embedded, references = embedded - centre, references - centre
    lengths = references.square().sum(dim=1)
    nearest = [
        torch.addmm(lengths, chunk, references.T, alpha=-2).amin(dim=1)
        for chunk in embedded.split(_CHUNK)
    ]
    squares = torch.cat(nearest) + embedded.square().sum(dim=1)
    return squares.clamp(min=LEAST_DISTANCE**2).sqrt()


def hold_out_distances(
    points: Tensor, held: HeldOut, noise: Tensor, reach: int
) -> tuple[Tensor, Tensor]:
    """Return each training pixel's (ways, pixels) distance from the other folds, and the limit.

    The limit must hold on new ground. So it goes by the folds that keep neighbours together, and
    leaves out other classes' pixels within ``reach``, whose features overlap the pixel's own.
    """
    labels, places = held.labels, held.places.double()
    overlaps = (torch.cdist(places, places, p=torch.inf) <= reach) & (labels[:, None] != labels)
    distances, remote = torch.zeros(2, *held.folds.shape)
    for way, numbers in enumerate(held.folds):
        for own in numbers == numbers.unique()[:, None]:
            if own.all():
                continue
            embedded = embed(points, fit_whitening(points[~own], labels[~own], noise))
            gaps = torch.cdist(embedded[own], embedded[~own])
            distances[way, own] = gaps.amin(dim=1)
            remote[way, own] = gaps.masked_fill(overlaps[own][:, ~own], torch.inf).amin(dim=1)
    remote = torch.where(remote.isfinite(), remote, distances)
    limit = remote[STRIPS:].amax(dim=0).quantile(FAMILIAR_SHARE)
    return distances.clamp(min=LEAST_DISTANCE), limit.clamp(min=2 * LEAST_DISTANCE)
