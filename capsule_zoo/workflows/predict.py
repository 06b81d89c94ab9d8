"""``predict``: a class for every pixel of a scene, or for every image."""

from functools import partial
from typing import Any

from capsule_zoo._base.files import StrPath, claim_outputs, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.classifier import Job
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
    legend: StrPath | None = None,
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
        legend: A table or QGIS style with the classes' colours, in place of the run's.
        refiner: Refine the map. Without one it is the network's own.
        patchwise: Classify each pixel's patch on its own: the same scores, far more slowly.
        allow_unfamiliar: Map a scene even if its spectra lie far from the training scene's.
        force: Replace outputs that an earlier ``predict`` wrote.
        devices: How many processes share the work.
        flags: Options that say how data is read, such as ``cube_key`` and ``data_dir``.
    """
    classifier = load(run, backend=backend)
    if legend is not None:
        classifier.adopt_legend(user_path(legend))
    chosen = resolve("refiner", refiner).build() if refiner is not None else None
    if (devices or 1) > 1:
        require_shareable(classifier.config)
    out, scores = user_path(out), None if confidence is None else user_path(confidence)
    task_class = find_task_class(classifier)
    outputs = task_class.list_outputs(out, scores) if devices == 1 or is_main_process() else []
    names = [*list_data_files(classifier.config.get("data", {})), data or ""]
    inputs = [path for path in map(user_path, names) if path.is_file()]
    inputs += [labels for path in inputs for labels in find_siblings(path)]
    share = partial(predict, run, data, out=out, device=device, backend=backend, **flags)
    share = partial(share, patchwise=patchwise, allow_unfamiliar=allow_unfamiliar)
    with (
        claim_outputs(outputs, force=force, inputs=inputs) as claim,
        join_processes(device, devices, share) as world,
    ):
        with world.main_first():
            task = task_class.reopen(classifier, {"data": data, **flags})
        classifier.to(world.device)
        job = Job(classifier, world, progress, chosen, allow_unfamiliar, patchwise=patchwise)
        return {"out": str(out), **task.predict(job, out, scores, claim)}
