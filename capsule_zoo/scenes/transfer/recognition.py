"""Finding a run's training pixels in another cube: a crop, a copy or an edit of its scene.

A pixel is known by the grain around it: the signs of the mixed second differences in a small
window. They ignore units, slopes and straight edges, so other ground agrees in half of them even
where 8-bit spectra are equal. Pixels that look alike vote for a shift between the two cubes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.georeference import find_shared_ground, is_same_grid
from capsule_zoo.scenes.inference import list_tiles
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.scenes.transfer.training_scene import TrainingScene
from capsule_zoo.scenes.windows import bounding_block, read_values

RADIUS = 3
BAND_GROUPS = 4
# At a true shift, agreeing signs exceed the others by this share, and by this many deviations.
AGREEMENT = 0.5
DEVIATIONS = 12.0
# Or so many signs agree without exception, which one pixel can supply.
EXACT_SIGNS = 128
MOST_PIXELS = 50_000
_MOST_PAIRS = 20_000_000
_SHIFTS_TRIED = 16
# A mosaic may hold a pixel more than once.
_COPIES = 4

Grain = NDArray[np.int8]


def thin_out(items: NDArray[Any], most: int = MOST_PIXELS) -> NDArray[Any]:
    """Return at most so many of the items, evenly spaced."""
    return items[:: max(1, -(-len(items) // most))]


def sign_pixels(scene: Scene, bands: Mask, pixels: NDArray[Any], share: float = 1) -> Grain:
    """Return the signatures by which these training pixels are known again.

    ``share`` is this scene's part of ``MOST_PIXELS``.
    """
    return read_grain(scene, bands, thin_out(pixels[:, :2], math.ceil(share * MOST_PIXELS)))


def find_training_pixels(scene: Scene, bands: Mask, asked: Mask, origin: TrainingScene) -> Mask:
    """Return the ``asked`` pixels that were trained on, going by their ground and their grain.

    On the grid of a run's only scene the grain alone counts, as it tells a copy from another date.
    Flight lines overlap on one grid without being copies, so for several all shared ground does.
    """
    found = np.zeros_like(asked)
    for part in (part for part in origin.list_parts() if len(part.training_pixels)):
        trained, sensor = part.training_pixels[:, :2], part.sensor
        if sensor.crs and sensor.transform and scene.crs and scene.transform:
            grid = replace(scene, crs=sensor.crs, transform=tuple(sensor.transform))
            if origin.scenes or not is_same_grid(grid, scene):
                found |= find_shared_ground(trained, grid, scene)
            if origin.scenes:
                continue
        if part.signatures.shape[1] == min(BAND_GROUPS, bands.sum()):
            found |= find_by_grain(scene, bands, asked, trained, part.signatures)
    return found & asked


def read_grain(scene: Scene, bands: Mask, pixels: NDArray[Any]) -> Grain:
    """Return (pixels, groups of bands, side, side) signs; 0 beyond the scene or its data."""
    groups = np.array_split(np.flatnonzero(bands), min(BAND_GROUPS, int(bands.sum())))
    numbers = _number_pixels(pixels, scene.shape[:2])
    wanted, side = numbers >= 0, 2 * RADIUS
    grain = np.zeros((len(pixels), len(groups), side, side), np.int8)
    for tile in list_tiles(scene, wanted):
        block = bounding_block(tile, wanted) or tile
        rows, cols = (slice(max(0, run.start - RADIUS), run.stop + RADIUS) for run in block)
        values = read_values(scene, (rows, cols))
        sums = np.dstack([values[..., group].sum(axis=2, dtype=np.float64) for group in groups])
        signs = np.nan_to_num(np.sign(np.diff(np.diff(sums, axis=0), axis=1))).astype(np.int8)
        signs = np.pad(signs, ((RADIUS, RADIUS), (RADIUS, RADIUS), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(signs, (side, side), (0, 1))
        inside = numbers[block][wanted[block]]
        grain[inside] = windows[pixels[inside, 0] - rows.start, pixels[inside, 1] - cols.start]
    return grain


def find_by_grain(
    scene: Scene, bands: Mask, asked: Mask, trained: NDArray[Any], trained_grain: Grain
) -> Mask:
    """Return which ``asked`` pixels are training pixels, in any of a cube's eight orientations.

    ``trained_grain`` is what ``sign_pixels`` gave for their ``(n, 2)`` places, ``trained``.
    """
    found = np.zeros_like(asked)
    pixels = thin_out(np.argwhere(asked))
    if not len(pixels):
        return found
    grain = read_grain(scene, bands, pixels).reshape(len(pixels), -1).astype(np.float32)
    numbers = _number_pixels(pixels, asked.shape)
    for places, turned in _orientations(trained, trained_grain):
        anchors, signs = thin_out(places, len(turned)), turned.reshape(len(turned), -1)
        for shift in _likely_shifts(anchors, signs, pixels, grain):
            inside = _lie_within(anchors + shift, asked.shape)
            met = numbers[tuple((anchors[inside] + shift).T)]
            products = signs[inside][met >= 0] * grain[met[met >= 0]]
            if _is_agreement(products, turned.shape[1]):
                moved = places + shift
                found[tuple(moved[_lie_within(moved, asked.shape)].T)] = True
    return found & asked


def _orientations(places: NDArray[Any], grain: Grain) -> Iterator[tuple[NDArray[Any], Grain]]:
    for _ in range(4):
        yield places, grain
        places, grain = places[:, ::-1], grain.swapaxes(2, 3)
        yield places, grain
        places, grain = places * (-1, 1), -grain[:, :, ::-1]


def _likely_shifts(
    anchors: NDArray[Any], signs: Grain, pixels: NDArray[Any], grain: NDArray[np.float32]
) -> NDArray[Any]:
    voters = thin_out(np.arange(len(anchors)), _MOST_PAIRS // len(pixels))
    likeness = signs[voters] @ grain.T
    support, found = [], []
    for _ in range(_COPIES):
        best = likeness.argmax(axis=1)
        found.append(pixels[best] - anchors[voters])
        support.append(likeness[np.arange(len(best)), best])
        likeness[np.arange(len(best)), best] = 0
    shifts, votes = np.unique(np.vstack(found), axis=0, return_inverse=True)
    totals = np.bincount(votes.ravel(), np.concatenate(support))
    return np.asarray(shifts[np.argsort(-totals)[:_SHIFTS_TRIED]])


def _is_agreement(products: NDArray[Any], groups: int) -> bool:
    """The groups of bands may all show the same grain, so they count as one witness."""
    count = np.count_nonzero(products)
    is_exact = products.sum() == count >= EXACT_SIGNS
    needed = max(AGREEMENT * count, DEVIATIONS * np.sqrt(groups * count))
    return bool(is_exact or products.sum() > needed)


def _number_pixels(pixels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.int32]:
    numbers = np.full(shape, -1, np.int32)
    numbers[tuple(pixels.T)] = np.arange(len(pixels))
    return numbers


def _lie_within(places: NDArray[Any], shape: tuple[int, ...]) -> Mask:
    return np.asarray(((places >= 0) & (places < shape)).all(axis=1))
