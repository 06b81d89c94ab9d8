"""``predict``: a class for every pixel of a scene, or for every image."""

import csv
import io
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import (
    Output,
    StrPath,
    begins_with,
    claim_outputs,
    user_path,
    write_text,
)
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.images import ImageData
from capsule_zoo.maps import (
    check_map_path,
    confidence_writer,
    list_map_outputs,
    map_writer,
    pixel_area,
)
from capsule_zoo.maps.refiner import Refiner
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.flags import list_data_files
from capsule_zoo.runs.mapping import as_trained, network_tiles, refined_tiles, tile_ids
from capsule_zoo.runs.reopening import reopen
from capsule_zoo.runs.saved import Classifier, load
from capsule_zoo.scenes.labels.finding import find_siblings
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.training.launch import is_main_process, joined, require_shareable
from capsule_zoo.training.world import World
from capsule_zoo.workflows.tasks.images import score_images


@dataclass(frozen=True)
class _Job:
    classifier: Classifier
    out: Path
    confidence: Path | None
    world: World
    progress: Progress
    check_outputs: Callable[[], None]


def predict(
    run: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath,
    confidence: StrPath | None = None,
    refiner: Spec | None = None,
    patchwise: bool = False,
    allow_unfamiliar: bool = False,
    force: bool = False,
    device: str = "auto",
    backend: str = "auto",
    devices: int | None = None,
    progress: Progress = silent,
    **flags: Any,
) -> dict[str, Any]:
    """Write the predicted classes to ``out``, and return how many of each there are.

    Args:
        run: A run folder or its ``model.safetensors``.
        data: A scene or images; the run's own by default.
        out: A map (.npy, .h5, .png, .tif or .hdr), or a .csv for images.
        confidence: A file for every class's score at every pixel.
        refiner: Refine the map. Without one it is the network's own.
        patchwise: Classify each pixel's patch on its own: the same scores, far more slowly.
        allow_unfamiliar: Map a scene even if its spectra lie far from the training scene's.
        force: Replace outputs that an earlier ``predict`` wrote.
        devices: How many processes share the work.
        flags: Options that say how data is read, such as ``cube_key`` and ``data_dir``.
    """
    classifier = load(run, backend=backend)
    chosen = resolve("refiner", refiner).build() if refiner is not None else None
    if (devices or 1) > 1:
        require_shareable(classifier.config)
    call: dict[str, Any] = {
        "call": "predict",
        "run": run,
        "data": data,
        "out": out,
        "patchwise": patchwise,
    }
    path = user_path(out)
    scores_path = None if confidence is None else user_path(confidence)
    outputs = _list_outputs(classifier, path, scores_path)
    with ExitStack() as stack:
        own = outputs if devices == 1 or is_main_process() else []
        inputs = _list_inputs(classifier, data)
        claim = stack.enter_context(claim_outputs(own, force=force, inputs=inputs))
        call |= {"device": device, "backend": backend, "allow_unfamiliar": allow_unfamiliar}
        world = stack.enter_context(joined(device, devices, call | flags))
        with world.main_first():
            found = reopen(classifier, {"data": data, **flags}, with_labels=False)
        if isinstance(found, Scene):
            claim.add_inputs(getattr(found.cube, "paths", ()))
        job = _Job(classifier.to(world.device), path, scores_path, world, progress, claim.check)
        if isinstance(found, Scene):
            scene = as_trained(classifier, found, familiar_only=not allow_unfamiliar)
            return _predict_scene(job, found, scene, chosen, patchwise=patchwise)
        if chosen is not None or confidence is not None:
            raise InputError(
                f"{found.source}: holds images, and --refiner and --confidence are for scenes. "
                "The .csv holds every score."
            )
        return _predict_images(job, found)


def _list_outputs(classifier: Classifier, out: Path, confidence: Path | None) -> list[Output]:
    if classifier.sensor is None:
        return [Output(out, begins_with(rb"image,class,name,score_"))]
    check_map_path(out)
    if confidence is None:
        return list_map_outputs(out)
    check_map_path(confidence, confidence=True)
    if confidence.resolve() == out.resolve():
        raise InputError(f"{out}: is given to both --out and --confidence. Name two files.")
    return list_map_outputs(out) + list_map_outputs(confidence)


def _list_inputs(classifier: Classifier, data: StrPath | None) -> list[Path]:
    """Return the data, what the run was trained on, and the labels that lie beside either."""
    names = [*list_data_files(classifier.config.get("data", {})), data or ""]
    given = [user_path(name) for name in names if user_path(name).is_file()]
    return given + [labels for path in given for labels in find_siblings(path)]


def _predict_scene(
    job: _Job, original: Scene, scene: Scene, refiner: Refiner | None, *, patchwise: bool
) -> dict[str, Any]:
    classifier = job.classifier
    tiles = network_tiles(classifier, scene, job.world, job.progress, patchwise=patchwise)
    if not job.world.is_main:
        list(tiles)
        return {}
    if refiner is not None:
        tiles = refined_tiles(classifier, scene, tiles, refiner, job.progress)
    counts: Counter[int] = Counter()
    legend = (original, classifier.class_ids, classifier.class_names)
    with ExitStack() as stack:
        classes = stack.enter_context(map_writer(job.out, *legend))
        scores = job.confidence and stack.enter_context(confidence_writer(job.confidence, *legend))
        for tile in tiles:
            ids = tile_ids(classifier, tile)
            classes.write(tile.rows, tile.cols, ids)
            if scores:
                values = np.where(tile.valid[..., None], tile.scores, np.float32("nan"))
                scores.write(tile.rows, tile.cols, values)
            found, sizes = np.unique(ids, return_counts=True)
            counts.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
        job.check_outputs()
    area = pixel_area(original)
    rows = [
        row | {"pixels": n, "area_m2": None if area is None else n * area}
        for row, n in _by_class(classifier, counts)
    ]
    shape = list(scene.shape[:2])
    return {"out": str(job.out), "shape": shape, "no_data": counts[0], "classes": rows}


def _predict_images(job: _Job, data: ImageData) -> dict[str, Any]:
    classifier = job.classifier
    if job.out.suffix.lower() != ".csv":
        raise InputError(f"{job.out}: predictions for images are a table. Name a .csv file.")
    images = data.tests.get("test", data.train)
    if data.tests:
        notice(f"{data.source} has a test set, so its {len(images):,} images are predicted.")
    scores = score_images(classifier, images, job.world, job.progress, "Predicting").numpy()
    if not job.world.is_main:
        return {}
    ids = np.array(classifier.class_ids)[scores.argmax(axis=1)].tolist()
    names = images.names or range(len(images))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "class", "name", *(f"score_{i}" for i in classifier.class_ids)])
    for name, key, row in zip(names, ids, scores, strict=True):
        label = _as_text(classifier.class_names.get(key, ""))
        writer.writerow([_as_text(str(name)), key, label, *(f"{value:.6f}" for value in row)])
    write_text(job.out, text.getvalue())
    rows = [row | {"images": n} for row, n in _by_class(classifier, Counter(ids))]
    return {"out": str(job.out), "classes": rows}


def _by_class(classifier: Classifier, counts: Counter[int]) -> list[tuple[dict[str, Any], int]]:
    names = classifier.class_names
    return [({"id": key, "name": names.get(key)}, counts[key]) for key in classifier.class_ids]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
