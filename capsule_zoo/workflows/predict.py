"""``predict``: a class for every pixel of a scene, or for every image."""

from functools import partial
from pathlib import Path
from typing import Any

from capsule_zoo._base.files import StrPath, claim_outputs, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.predictions import PredictRequest
from capsule_zoo.runs.request import list_data_files
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.scenes.labels.finding import find_siblings
from capsule_zoo.training.launch import is_main_process, join_processes, require_shareable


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
    scores_path = None if confidence is None else user_path(confidence)
    request = PredictRequest(user_path(out), scores_path, patchwise, allow_unfamiliar)
    task_class = find_task_class(classifier)
    outputs = task_class.list_outputs(request) if devices == 1 or is_main_process() else []
    inputs = _list_inputs([*list_data_files(classifier.config.get("data", {})), data or ""])
    share = partial(predict, run, data, out=out, device=device, backend=backend, **flags)
    share = partial(share, patchwise=patchwise, allow_unfamiliar=allow_unfamiliar)
    with (
        claim_outputs(outputs, force=force, inputs=inputs) as claim,
        join_processes(device, devices, share) as world,
    ):
        with world.main_first():
            task = task_class.reopen(classifier, {"data": data, **flags})
        job = Job(classifier.to(world.device), world, progress, chosen)
        return {"out": str(request.out), **task.predict(job, request, claim)}


def _list_inputs(names: list[StrPath]) -> list[Path]:
    """Return those that are files, and the labels that lie beside them."""
    given = [user_path(name) for name in names if user_path(name).is_file()]
    return given + [labels for path in given for labels in find_siblings(path)]
