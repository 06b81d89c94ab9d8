"""Classifying a scene with a saved model: tiles from all processes, refined if asked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.maps.refiner import scratch_scores, unload
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.reopening import find_own_pixels
from capsule_zoo.scenes.inference import Tile, list_tiles, score_tiles
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.familiarity import screen_scene
from capsule_zoo.scenes.transfer.resampling import match_bands
from capsule_zoo.scenes.windows import blocks

_REFINED_TILE = 512


@dataclass
class SceneMap:
    """Class ids by pixel, 0 for no data; the winner's score; and the refiner's ids, if any."""

    ids: NDArray[np.int32]
    confidence: NDArray[np.float32]
    refined: NDArray[np.int32] | None


def as_trained(classifier: SceneClassifier, scene: Scene, *, familiar_only: bool = False) -> Scene:
    """Return the scene with the bands and the scale of stored values that the model knows.

    With ``familiar_only``, one that is unlike the training scene is refused.
    """
    origin, mean = classifier.origin, classifier.preprocessor.mean.cpu().double().numpy()
    matched = match_bands(scene, origin.sensor, mean, origin.band_covariance)
    if not familiar_only or find_own_pixels(origin, matched) is not None:
        return matched
    return screen_scene(matched, origin, classifier.preprocessor)


def network_tiles(
    job: Job[SceneClassifier], scene: Scene, only: NDArray[np.bool_] | None = None
) -> Iterator[Tile]:
    """Yield the tiles that ``only`` touches. Other processes send their share, and yield none."""
    world, places = job.world, list_tiles(scene, only)
    classifier, share = job.classifier, places[world.rank :: world.size]
    own = score_tiles(scene, share, classifier.preprocessor, classifier.network, job.patchwise)
    if not world.is_main:
        for tile in own:
            world.send_to_main(tile)
        return
    job.progress("Mapping", 0, len(places))
    for index in range(len(places)):
        rank = index % world.size
        yield world.receive_from(rank) if rank else next(own)
        job.progress("Mapping", index + 1, len(places))


def refine_tiles(job: Job[SceneClassifier], scene: Scene, tiles: Iterator[Tile]) -> Iterator[Tile]:
    """Gather the tiles, refine them as a whole, and yield the result; with no refiner, the same."""
    if job.refiner is None or not job.world.is_main:
        yield from tiles
        return
    rows, cols, _ = scene.shape
    scores = scratch_scores((rows, cols, len(job.classifier.class_ids)))
    valid = np.zeros((rows, cols), bool)
    for tile in tiles:
        scores[tile.rows, tile.cols], valid[tile.rows, tile.cols] = tile.scores, tile.valid
        unload(scores)
    pinned, origin = np.full((rows, cols), -1, np.int32), job.classifier.origin
    if (own := find_own_pixels(origin, scene)) is not None:
        down, across, classes = own.T
        pinned[down, across] = classes
    else:
        notice("This is not the cube that was trained on, so the refiner pins no labels.")
    job.progress("Refining", 0, None)
    refined = job.refiner.refine(scores, replace(scene, labels=None), pinned, valid)
    for block in blocks(rows, cols, _REFINED_TILE):
        if np.shape(refined) != scores.shape or not np.isfinite(refined[block][valid[block]]).all():
            raise InputError(
                f"The refiner {type(job.refiner).__name__} did not return finite scores of shape "
                f"{scores.shape}. Test it with `capsule-zoo check refiner`, or use another."
            )
        yield Tile(*block, np.asarray(refined[block], np.float32), valid[block])
        unload(refined)


def map_scene(
    job: Job[SceneClassifier], scene: Scene, only: NDArray[np.bool_] | None = None
) -> SceneMap:
    """Classify a scene into memory; without a refiner, just the tiles that ``only`` touches."""
    ids, confidence = np.zeros(scene.shape[:2], np.int32), np.zeros(scene.shape[:2], np.float32)
    refined = None if job.refiner is None else np.zeros_like(ids)

    def record(tile: Tile) -> Tile:
        ids[tile.rows, tile.cols] = tile.best_ids(job.classifier.class_ids)
        confidence[tile.rows, tile.cols] = tile.scores.max(axis=-1)
        return tile

    tiles = network_tiles(job, scene, only if refined is None else None)
    for tile in refine_tiles(job, scene, map(record, tiles)):
        if refined is not None:
            refined[tile.rows, tile.cols] = tile.best_ids(job.classifier.class_ids)
    return SceneMap(ids, confidence, refined)
