"""Writing predicted classes: a map for a scene, and a table for images."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.files import Claim, begins_with, write_text
from capsule_zoo._base.text import as_spreadsheet_text
from capsule_zoo.images import ImageSet
from capsule_zoo.maps.writers import map_writer
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.scenes.georeference import pixel_area
from capsule_zoo.scenes.inference import Tile
from capsule_zoo.scenes.scene import Scene

is_prediction_table = begins_with(rb"image,class,name,score_")


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of ``predict`` that say what is written, and how it is computed."""

    out: Path
    confidence: Path | None
    patchwise: bool
    allow_unfamiliar: bool


def write_maps(
    classifier: Classifier,
    scene: Scene,
    tiles: Iterable[Tile],
    request: PredictRequest,
    claim: Claim,
) -> dict[str, Any]:
    """Write the classes, and the scores if asked, on the scene's grid; return their areas."""
    counts: Counter[int] = Counter()
    legend = (scene, classifier.class_ids, classifier.class_names)
    with ExitStack() as stack:
        classes, scores = stack.enter_context(map_writer(request.out, *legend)), None
        if request.confidence is not None:
            scores = stack.enter_context(map_writer(request.confidence, *legend, scores=True))
        for tile in tiles:
            ids = tile.best_ids(classifier.class_ids)
            classes.write(tile.rows, tile.cols, ids)
            if scores is not None:
                values = np.where(tile.valid[..., None], tile.scores, np.float32("nan"))
                scores.write(tile.rows, tile.cols, values)
            found, sizes = np.unique(ids, return_counts=True)
            counts.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
        claim.check()
    area, rows = pixel_area(scene), _count_classes(classifier, counts, "pixels")
    for row in rows:
        row["area_m2"] = None if area is None else row["pixels"] * area
    return {"shape": list(scene.shape[:2]), "no_data": counts[0], "classes": rows}


def write_table(
    classifier: Classifier, images: ImageSet, scores: NDArray[np.float32], out: Path
) -> dict[str, Any]:
    """Write each image's class and scores. Return how many images each class has."""
    ids = np.array(classifier.class_ids)[scores.argmax(axis=1)].tolist()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "class", "name", *(f"score_{i}" for i in classifier.class_ids)])
    for name, key, row in zip(images.names or range(len(images)), ids, scores, strict=True):
        label = as_spreadsheet_text(classifier.class_names.get(key, ""))
        image = as_spreadsheet_text(str(name))
        writer.writerow([image, key, label, *(f"{value:.6f}" for value in row)])
    write_text(out, text.getvalue())
    return {"classes": _count_classes(classifier, Counter(ids), "images")}


def _count_classes(classifier: Classifier, counts: Counter[int], unit: str) -> list[dict[str, Any]]:
    names = classifier.class_names
    return [{"id": key, "name": names.get(key), unit: counts[key]} for key in classifier.class_ids]
