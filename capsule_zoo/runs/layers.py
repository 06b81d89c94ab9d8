"""The files that ``predict`` makes of a scene: the map, and the layers that say what to trust."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import notice
from capsule_zoo._base.files import Claim, Output
from capsule_zoo.maps.writers import list_map_outputs, map_writer
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.mapping import TRAIN_AGAIN, require_gauge
from capsule_zoo.scenes.georeference import pixel_area
from capsule_zoo.scenes.inference import Tile
from capsule_zoo.scenes.scene import Scene

Layers = Mapping[str, Path]
"""Files by the option that asked for them: ``confidence``, ``novelty`` or ``mask``."""

UNKNOWN = "unknown"
_MASK_NAMES = {1: "familiar", 2: UNKNOWN}
_MASK_COLOURS = {1: (205, 208, 212)}


def list_layer_outputs(out: Path, layers: Layers) -> list[Output]:
    """Return the files that ``write_layers`` would write, or refuse what it cannot."""
    more = [list_map_outputs(path, scores=name != "mask") for name, path in layers.items()]
    return sum(more, list_map_outputs(out))


def needs_gauge(job: Job[SceneClassifier], layers: Layers) -> bool:
    """Whether these outputs take a gauge's readings. Refuse or warn if the model has none."""
    options = [f"--{name}" for name in layers if name != "confidence"]
    options += ["--map-unknown"] * job.map_unknown
    if options:
        require_gauge(job.classifier, options[0])
    is_calibrated = "confidence" in layers and not job.raw_scores
    if is_calibrated and not job.classifier.gauge.is_fitted:
        notice(f"--confidence holds this model's raw scores, not probabilities. {TRAIN_AGAIN}")
    return is_calibrated or bool(options)


def write_layers(
    job: Job[SceneClassifier],
    scene: Scene,
    tiles: Iterator[Tile],
    out: Path,
    layers: Layers,
    claim: Claim,
) -> dict[str, Any]:
    """Write each tile to the map and the layers, and return how many pixels each class has."""
    classifier, counts, unknown = job.classifier, Counter[int](), 0
    ids, names = list(classifier.class_ids), dict(classifier.class_names)
    mapped_ids, unknown_id = ids, max(*ids, *names) + 1
    if job.map_unknown:
        is_taken = UNKNOWN in map(str.casefold, names.values())
        mapped_ids, names[unknown_id] = [*ids, unknown_id], "unfamiliar" if is_taken else UNKNOWN
    legends: dict[str, dict[str, Any]] = {
        "out": {"ids": mapped_ids, "names": names, "colours": classifier.colours},
        "confidence": {"ids": ids, "names": names, "scores": True},
        "novelty": {"ids": [1], "names": {1: "novelty"}, "scores": True},
        "mask": {"ids": _MASK_NAMES, "names": _MASK_NAMES, "colours": _MASK_COLOURS},
    }
    with ExitStack() as stack:
        rasters = {
            name: stack.enter_context(map_writer(path, scene, **legends[name]))
            for name, path in {"out": out, **layers}.items()
        }
        for tile in tiles:
            values: dict[str, Any] = {"out": tile.best_ids(ids)}
            gaps = np.where(tile.valid, np.float32(0), np.float32("nan"))[..., None]
            if "confidence" in layers:
                values["confidence"] = gaps + (tile.scores if job.raw_scores else tile.confidence)
            if tile.novelty is not None:
                values["novelty"] = gaps + tile.novelty[..., None]
                values["mask"] = tile.valid.astype(np.uint8) + tile.unknown
                unknown += int(tile.unknown.sum())
            if job.map_unknown:
                values["out"][tile.unknown] = unknown_id
            counts.update(values["out"].ravel().tolist())
            for name, raster in rasters.items():
                raster.write(tile.rows, tile.cols, values[name])
        claim.check()
    area, rows = pixel_area(scene), []
    for key in mapped_ids:
        size = {"pixels": counts[key], "area_m2": None if area is None else counts[key] * area}
        rows.append({"id": key, "name": names.get(key), **size})
    summary = {"shape": list(scene.shape[:2]), "no_data": counts[0], "classes": rows}
    return summary if tile.novelty is None else summary | {"unknown": unknown}
