"""Classifying a scene with a saved model: tiles from all processes, refined if asked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.evaluation.reliability import measure_reliability
from capsule_zoo.maps.refiner import scratch_scores, unload
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.reopening import find_own_pixels
from capsule_zoo.scenes.inference import Tile, list_tiles, score_tiles
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.familiarity import screen_scene
from capsule_zoo.scenes.transfer.resampling import match_bands
from capsule_zoo.scenes.windows import blocks

_REFINED_TILE = 512
TRAIN_AGAIN = (
    "It is from before calibration, or was not made by train. To repeat its training, pass its "
    "config.yaml to train --config."
)


@dataclass
class SceneMap:
    """A scene's class ids by pixel, 0 for no data, and what is known of each.

    Attributes:
        confidence: That the id is right. For a model without a gauge, its raw score.
        unknown: None without a gauge.
        refined: The refiner's ids, if there is one.
    """

    ids: NDArray[np.int32]
    confidence: NDArray[np.float32]
    raw_scores: NDArray[np.float32]
    unknown: NDArray[np.bool_] | None
    refined: NDArray[np.int32] | None
    refined_confidence: NDArray[np.float32] | None

    def measure_reliability(self, test: NDArray[np.bool_], truth: NDArray[Any]) -> dict[str, Any]:
        """Return the reliability of each kind of confidence that it has, on the ``test`` pixels."""
        kinds = {"raw_scores": (self.raw_scores, self.ids)}
        if self.unknown is not None:
            kinds["map"] = (self.confidence, self.ids)
            if self.refined is not None and self.refined_confidence is not None:
                kinds["refined"] = (self.refined_confidence, self.refined)
        return {
            name: measure_reliability(confidence[test], ids[test] == truth)
            for name, (confidence, ids) in kinds.items()
        }


def require_gauge(classifier: SceneClassifier, option: str) -> None:
    """Refuse an option to a model that has stored nothing about where it can be trusted."""
    if not classifier.gauge.is_fitted:
        raise InputError(f"{option}: this model cannot tell where it is unsure. {TRAIN_AGAIN}")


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
    job: Job[SceneClassifier],
    scene: Scene,
    only: NDArray[np.bool_] | None = None,
    *,
    gauged: bool = False,
) -> Iterator[Tile]:
    """Yield the tiles that ``only`` touches. Other processes send their share, and yield none.

    If any process asks for ``gauged`` ones and the model has a gauge, they hold its readings.
    """
    world, places = job.world, list_tiles(scene, only)
    classifier, share = job.classifier, places[world.rank :: world.size]
    gauge = classifier.gauge if world.largest(gauged) and classifier.gauge.is_fitted else None
    parts = classifier.preprocessor, classifier.network
    own = score_tiles(scene, share, *parts, job.patchwise, gauge)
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
    valid, readings = np.zeros((rows, cols), bool), dict[str, NDArray[np.float32]]()
    for tile in tiles:
        scores[tile.rows, tile.cols], valid[tile.rows, tile.cols] = tile.scores, tile.valid
        for name in ("probabilities", "novelty") if tile.novelty is not None else ():
            values = getattr(tile, name)
            if name not in readings:
                readings[name] = scratch_scores((rows, cols, *values.shape[2:]))
            readings[name][tile.rows, tile.cols] = values
        unload(scores, *readings.values())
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
        kept: dict[str, Any] = {name: np.array(each[block]) for name, each in readings.items()}
        yield replace(Tile(*block, np.asarray(refined[block], np.float32), valid[block]), **kept)
        unload(refined, *readings.values())


def map_scene(
    job: Job[SceneClassifier], scene: Scene, only: NDArray[np.bool_] | None = None
) -> SceneMap:
    """Classify a scene into memory; without a refiner, just the tiles that ``only`` touches."""
    ids, confidence = np.zeros(scene.shape[:2], np.int32), np.zeros(scene.shape[:2], np.float32)
    raw_scores, unknown = np.zeros_like(confidence), np.zeros(ids.shape, bool)
    refined, refined_confidence = None, None
    if job.refiner is not None:
        refined, refined_confidence = np.zeros_like(ids), np.zeros_like(confidence)

    def record(tile: Tile) -> Tile:
        at = tile.rows, tile.cols
        ids[at], unknown[at] = tile.best_ids(job.classifier.class_ids), tile.unknown
        confidence[at], raw_scores[at] = tile.confidence.max(axis=-1), tile.scores.max(axis=-1)
        return tile

    tiles = network_tiles(job, scene, only if refined is None else None, gauged=True)
    for tile in refine_tiles(job, scene, map(record, tiles)):
        if refined is not None and refined_confidence is not None:
            refined[tile.rows, tile.cols] = tile.best_ids(job.classifier.class_ids)
            refined_confidence[tile.rows, tile.cols] = tile.confidence.max(axis=-1)
    mask = unknown if job.classifier.gauge.is_fitted else None
    return SceneMap(ids, confidence, raw_scores, mask, refined, refined_confidence)
