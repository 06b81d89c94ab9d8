"""Splits that keep training and test pixels in different places.

Blocks dealt out at random leave almost no test pixel on a small scene once a wide buffer is taken
off. So the test side is grown instead: one block at a time, always the one that gains the most
for the training pixels that it and its buffer use up. Only the label map is looked at.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from capsule_zoo.scenes.splits.stratified import Mask, draw

MAX_BLOCKS = 400
# The search counts a sample of the labelled pixels, so its cost does not grow with the scene.
MAX_PROBES = 12_000
ATTEMPTS = 12
# The spread of the random factor on each block's merit, which makes attempts and seeds differ.
JITTER = 0.35
# How far the training share may fall below the one asked for, relative to the smaller side.
TOLERANCE = 0.04
FIELD_ORDERS = 20

Boxes = NDArray[np.intp]
"""(boxes, 2, 2): the first and the last row and column of each box."""


def near(mask: Mask, reach: int) -> Mask:
    """Mark the pixels that are at most ``reach`` rows and columns from a marked one."""
    side = 2 * min(reach, max(mask.shape)) + 1
    return np.asarray(ndimage.maximum_filter(mask, side, mode="constant"))


def training_blocks(
    labels: NDArray[Any], share: float, buffer: int, rng: np.random.Generator
) -> Mask:
    """Return about ``share`` of the labelled pixels, with some of every class.

    They are placed so that as many classes and pixels as can be lie beyond ``buffer`` of them.
    """
    buffer = min(buffer, max(labels.shape))
    places = np.argwhere(labels > 0)
    classes = np.unique(labels[labels > 0], return_inverse=True)[1]
    side = _block_side(places, buffer)
    ends, end_pixels = _class_ends(places, classes, side, buffer)
    boxes = np.concatenate([_grid_boxes(places, side, rng), ends])
    search = _Search(places, classes, end_pixels, boxes, buffer, share, rng)
    _, chosen = max((search.attempt() for _ in range(ATTEMPTS)), key=lambda result: result[0])
    held_out = np.zeros(labels.shape, bool)
    for (top, left), (bottom, right) in boxes[chosen]:
        held_out[top : bottom + 1, left : right + 1] = True
    return np.asarray((labels > 0) & ~near(held_out, buffer))


def _block_side(places: NDArray[np.intp], buffer: int) -> int:
    # A wide buffer makes small blocks cluster by itself; without one they must be large.
    side = max(2, round(math.sqrt(len(places)) / 6) - buffer, math.isqrt(len(places) // MAX_BLOCKS))
    sample = places[:: 1 + len(places) // (10 * MAX_PROBES)]
    while len(np.unique(_cells(sample, side))) > MAX_BLOCKS:
        side = math.ceil(side * 1.15)
    return side


def _cells(places: NDArray[np.intp], side: int) -> NDArray[np.intp]:
    down, across = (places // side).T
    return np.asarray(down * (across.max() + 1) + across)


def _grid_boxes(places: NDArray[np.intp], side: int, rng: np.random.Generator) -> Boxes:
    """Lay a grid at a random offset, and shrink each cell to its labelled pixels."""
    cells = _cells(places + rng.integers(side, size=2), side)
    order = np.argsort(cells, kind="stable")
    starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
    ordered = places[order]
    return np.stack([np.minimum.reduceat(ordered, starts), np.maximum.reduceat(ordered, starts)], 1)


def _class_ends(
    places: NDArray[np.intp], classes: NDArray[np.intp], side: int, buffer: int
) -> tuple[Boxes, list[int]]:
    """Return boxes at the far ends of each class, and the index of the outermost pixel of each.

    With them a class that is only just longer than the buffer can be split, wherever the grid is.
    """
    boxes, outermost = [], []
    for index in range(classes.max() + 1):
        members = np.flatnonzero(classes == index)
        own = places[members]
        for axis in np.flatnonzero(np.ptp(own, axis=0) > buffer):
            reach = np.full(2, side // 2)
            reach[axis] = min(side - 1, (np.ptp(own[:, axis]) - buffer - 1) // 2)
            for end in (own[:, axis].argmin(), own[:, axis].argmax()):
                inside = own[(np.abs(own - own[end]) <= reach).all(axis=1)]
                boxes.append([inside.min(axis=0), inside.max(axis=0)])
                outermost.append(int(members[end]))
    return np.array(boxes, np.intp).reshape(-1, 2, 2), outermost


class _Search:
    """Chooses the test boxes. Amounts are shares of each class, estimated on probe pixels."""

    def __init__(
        self,
        places: NDArray[np.intp],
        classes: NDArray[np.intp],
        required: list[int],
        boxes: Boxes,
        buffer: int,
        share: float,
        rng: np.random.Generator,
    ) -> None:
        sizes = np.bincount(classes)
        fair = np.maximum(sizes * MAX_PROBES // len(classes), 1 + MAX_PROBES // (4 * len(sizes)))
        is_probe = draw(classes, np.minimum(sizes, fair), rng)
        is_probe[required] = True
        probes = places[is_probe]
        self.members = np.eye(len(sizes), dtype=np.float32)[classes[is_probe]]
        self.probes = self.members.sum(axis=0)
        self.inside, self.shaded = _covered(probes, boxes, 0), _covered(probes, boxes, buffer)
        self.gains, self.losses = self.inside.T @ self.members, self.shaded.T @ self.members
        self.class_share = sizes / len(classes)
        self.share, self.rng = share, rng

    def worth(self, train: NDArray[Any], test: NDArray[Any]) -> NDArray[Any]:
        """Rate probe counts, (..., classes). A class is worth most when split as was asked."""
        balance = train**self.share * test ** (1 - self.share) / self.probes
        equal = 1 / len(self.probes)
        return np.asarray(balance @ (self.class_share + equal) + equal * (test > 0).sum(axis=-1))

    def attempt(self) -> tuple[tuple[int, float], list[int]]:
        """Grow one test side. Return how good it is, and its boxes."""
        gains, losses = self.gains.copy(), self.losses.copy()
        train, test = self.probes.copy(), np.zeros_like(self.probes)
        in_train, in_test = np.ones(len(self.members), bool), np.zeros(len(self.members), bool)
        weight = self.class_share / self.probes
        lowest = self.share - TOLERANCE * min(self.share, 1 - self.share)
        luck = self.rng.lognormal(0, JITTER, len(gains))
        chosen: list[int] = []
        while True:
            left, cost = train @ weight, losses @ weight
            possible = gains.any(axis=1) & (losses < train).all(axis=1)
            allowed = possible & (left - cost >= lowest)
            if left <= self.share:
                allowed &= (cost == 0) | gains[:, test == 0].any(axis=1)
            if not chosen and not allowed.any():
                allowed = possible & (cost == cost.min(initial=np.inf, where=possible))
            if not len(options := np.flatnonzero(allowed)):
                return (int((test > 0).sum()), float(self.worth(train, test))), chosen
            change = self.worth(train - losses[options], test + gains[options])
            merit = (change - self.worth(train, test)) / (cost[options] + 1e-6)
            box = int(options[np.argmax(merit * luck[options])])
            chosen.append(box)
            train, test = train - losses[box], test + gains[box]
            lost, won = self.shaded[:, box] & in_train, self.inside[:, box] & ~in_test
            losses -= self.shaded[lost].T @ self.members[lost]
            gains -= self.inside[won].T @ self.members[won]
            in_train &= ~lost
            in_test |= won


def _covered(probes: NDArray[np.intp], boxes: Boxes, margin: int) -> Mask:
    """Return which probes lie within ``margin`` of which boxes, as (probes, boxes)."""
    covered = np.ones((len(probes), len(boxes)), bool)
    for axis in (0, 1):
        covered &= probes[:, axis, None] >= boxes[:, 0, axis] - margin
        covered &= probes[:, axis, None] <= boxes[:, 1, axis] + margin
    return covered


def training_fields(
    labels: NDArray[Any], usable: Mask, share: float, rng: np.random.Generator
) -> Mask:
    """Return whole fields that hold about ``share`` of the ``usable`` labelled pixels.

    A field is a region of one class whose pixels touch at a side or a corner. A class has fields
    on both sides if it has two, and trains if it has one. A gap in the data parts no field.
    """
    ids, sizes = np.unique(labels[usable], return_counts=True)
    ranks = np.where(np.isin(labels, ids), np.searchsorted(ids, labels) + 1, 0)
    windows = ndimage.find_objects(ranks)
    train = np.zeros(labels.shape, bool)
    wanted, remaining = share * sizes.sum(), sizes.sum()
    # Large classes go last and make up for what the small ones, with their few fields, missed.
    for index in np.argsort(sizes, kind="stable"):
        window = windows[index]
        fields, _ = ndimage.label(ranks[window] == index + 1, np.ones((3, 3)))
        numbers, areas = np.unique(fields[usable[window] & (fields > 0)], return_counts=True)
        chosen = _pick_fields(areas, wanted * sizes[index] / remaining, rng)
        train[window] |= np.isin(fields, numbers[chosen])
        wanted, remaining = wanted - areas[chosen].sum(), remaining - sizes[index]
    return train & usable


def _pick_fields(areas: NDArray[Any], wanted: float, rng: np.random.Generator) -> NDArray[Any]:
    """Take a random set that comes near ``wanted``, not the nearest, so that seeds differ."""
    best, best_miss = np.arange(1), math.inf
    for _ in range(FIELD_ORDERS if len(areas) > 1 else 0):
        order = rng.permutation(len(areas))
        misses = np.abs(np.cumsum(areas[order[:-1]]) - wanted)
        if misses.min() < best_miss:
            best, best_miss = order[: misses.argmin() + 1], misses.min()
        if best_miss <= 0.2 * min(wanted, areas.sum() - wanted):
            break
    return best


def are_scattered(labels: NDArray[Any]) -> bool:
    """Whether most labelled pixels touch no other."""
    regions = ndimage.label(labels > 0, np.ones((3, 3)))[0][labels > 0]
    return bool(2 * (np.bincount(regions) == 1).sum() > len(regions))
