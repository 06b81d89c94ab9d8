"""Classifying a scene with a saved model: tiles from all processes, refined if asked."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed as dist

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.progress import Progress
from capsule_zoo.maps.refiner import Refiner
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.runs.screening import screen_scene
from capsule_zoo.scenes.inference import Tile, count_tiles, score_tiles
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.scratch import scratch_scores, unload
from capsule_zoo.scenes.transfer.resampling import match_bands
from capsule_zoo.scenes.windows import blocks
from capsule_zoo.sources.fingerprints import is_same_cube
from capsule_zoo.training.world import World

_REFINED_TILE = 512


@dataclass
class SceneMap:
    """Class ids by pixel, 0 for no data; the winner's score; and the refiner's ids, if any."""

    ids: NDArray[np.int32]
    confidence: NDArray[np.float32]
    refined: NDArray[np.int32] | None = None


def as_trained(classifier: Classifier, scene: Scene, *, familiar_only: bool = False) -> Scene:
    """Return the scene with the bands and the scale of stored values that the model knows.

    With ``familiar_only``, one that is unlike the training scene is refused.
    """
    sensor = classifier.sensor
    if sensor is None or classifier.preprocessor is None:
        raise InputError(
            f"{scene.source}: is a scene, and this model was not trained on one. Give it images, "
            "or train a model on a scene."
        )
    matched = match_bands(
        scene,
        bands=sensor.bands,
        wavelengths=None if sensor.wavelengths is None else np.array(sensor.wavelengths),
        good_bands=None if sensor.good_bands is None else np.array(sensor.good_bands),
        scale=np.array(sensor.scale) if isinstance(sensor.scale, list) else sensor.scale,
        offset=np.array(sensor.offset) if isinstance(sensor.offset, list) else sensor.offset,
        mean=classifier.preprocessor.mean.cpu().numpy(),
        covariance=classifier.band_covariance,
    )
    if not familiar_only or is_same_cube(classifier.trained_on, matched):
        return matched
    return screen_scene(classifier, matched)


def network_tiles(
    classifier: Classifier,
    scene: Scene,
    world: World,
    progress: Progress,
    *,
    patchwise: bool = False,
    only: NDArray[np.bool_] | None = None,
) -> Iterator[Tile]:
    """Yield every tile in the main process. The others compute their share and yield none."""
    assert classifier.preprocessor is not None
    own = score_tiles(
        scene,
        classifier.preprocessor,
        classifier.network,
        device=world.device,
        patchwise=patchwise,
        only=only,
        share=(world.rank, world.size),
    )
    if not world.is_main:
        for tile in own:
            _send(tile)
        return
    total = count_tiles(scene, only=only)
    progress("Mapping", 0, total)
    for done, rank in zip(range(1, total + 1), itertools.cycle(range(world.size))):
        yield _receive(rank, len(classifier.class_ids)) if rank else next(own)
        progress("Mapping", done, total)


def refined_tiles(
    classifier: Classifier,
    scene: Scene,
    tiles: Iterator[Tile],
    refiner: Refiner,
    progress: Progress,
) -> Iterator[Tile]:
    """Gather the network's tiles, refine them as a whole, and yield the result by tile."""
    rows, cols, _ = scene.shape
    scores = scratch_scores((rows, cols, len(classifier.class_ids)))
    valid = np.zeros((rows, cols), bool)
    for tile in tiles:
        scores[tile.rows, tile.cols], valid[tile.rows, tile.cols] = tile.scores, tile.valid
        unload(scores)
    pinned = np.full((rows, cols), -1, np.int32)
    pixels = classifier.training_pixels
    if pixels is not None and is_same_cube(classifier.trained_on, scene):
        pinned[pixels[:, 0], pixels[:, 1]] = pixels[:, 2]
    else:
        notice("This is not the cube that was trained on, so the refiner pins no labels.")
    progress("Refining", 0, None)
    refined = refiner.refine(scores, replace(scene, labels=None), pinned, valid)
    fits = np.shape(refined) == scores.shape
    for block in blocks(rows, cols, _REFINED_TILE):
        if not fits or not np.isfinite(refined[block][valid[block]]).all():
            raise InputError(
                f"The refiner {type(refiner).__name__} did not return finite scores of shape "
                f"{scores.shape}. Test it with `capsule-zoo check refiner`, or use another."
            )
        yield Tile(*block, np.asarray(refined[block], np.float32), valid[block])
        unload(refined)


def tile_ids(classifier: Classifier, tile: Tile) -> NDArray[np.int32]:
    """Return the user's id of each pixel's best class, and 0 where there is no data."""
    best = np.array(classifier.class_ids, np.int32)[tile.scores.argmax(axis=-1)]
    return np.where(tile.valid, best, np.int32(0))


def map_scene(
    classifier: Classifier,
    scene: Scene,
    world: World,
    progress: Progress,
    *,
    refiner: Refiner | None = None,
    only: NDArray[np.bool_] | None = None,
) -> SceneMap:
    """Classify a scene into memory; without a refiner, just the tiles that ``only`` touches."""
    result = SceneMap(np.zeros(scene.shape[:2], np.int32), np.zeros(scene.shape[:2], np.float32))

    def recorded() -> Iterator[Tile]:
        wanted = only if refiner is None else None
        for tile in network_tiles(classifier, scene, world, progress, only=wanted):
            result.ids[tile.rows, tile.cols] = tile_ids(classifier, tile)
            result.confidence[tile.rows, tile.cols] = tile.scores.max(axis=-1)
            yield tile

    if refiner is None or not world.is_main:
        for _ in recorded():
            pass
        return result
    result.refined = np.zeros_like(result.ids)
    for tile in refined_tiles(classifier, scene, recorded(), refiner, progress):
        result.refined[tile.rows, tile.cols] = tile_ids(classifier, tile)
    return result


def _send(tile: Tile) -> None:
    dist.send(torch.tensor([tile.rows.start, tile.rows.stop, tile.cols.start, tile.cols.stop]), 0)
    dist.send(torch.from_numpy(np.dstack([tile.scores, tile.valid])).contiguous(), 0)


def _receive(rank: int, classes: int) -> Tile:
    bounds = torch.zeros(4, dtype=torch.int64)
    dist.recv(bounds, rank)
    top, bottom, left, right = bounds.tolist()
    body = torch.zeros(bottom - top, right - left, classes + 1, dtype=torch.float32)
    dist.recv(body, rank)
    values = body.numpy()
    return Tile(slice(top, bottom), slice(left, right), values[..., :-1], values[..., -1] > 0)
