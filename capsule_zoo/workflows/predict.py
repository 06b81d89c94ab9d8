"""``predict``: a class for every pixel of a scene, or for every image."""

from functools import partial
from typing import Any

from capsule_zoo._base.errors import InputError, without_notices
from capsule_zoo._base.files import StrPath, StrPaths, claim_outputs, list_paths, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.classifier import Classifier, Job, SceneClassifier
from capsule_zoo.runs.reopening import Flags, find_source
from capsule_zoo.runs.request import list_data_files
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.scenes.labels.finding import find_siblings
from capsule_zoo.sources.memory import is_in_memory
from capsule_zoo.sources.several import name_scenes
from capsule_zoo.training.launch import is_main_process, join_processes, require_shareable
from capsule_zoo.workflows.predict_several import NAME, predict_each


def predict(
    run: StrPath,
    data: StrPaths | None = None,
    *,
    out: StrPath,
    confidence: StrPath | None = None,
    raw_scores: bool = False,
    mask: StrPath | None = None,
    novelty: StrPath | None = None,
    map_unknown: bool = False,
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
        data: A scene, several, or images; the run's own by default.
        out: A map (.npy, .h5, .png, .tif or .hdr), or a .csv for images. For several scenes, a
            folder, or a name in which ``{name}`` stands for each one's; the result has ``maps``.
        confidence: A file for every class's probability at every pixel.
        raw_scores: Write the network's or the refiner's own scores there instead.
        mask: A map with 2 where a pixel is unlike all training pixels, and 1 elsewhere.
        novelty: A file for how unlike them each pixel is. The mask marks values above 1.
        map_unknown: Give those pixels a class of their own in ``out``, after the last id.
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
    if raw_scores and confidence is None:
        raise InputError("--raw-scores says what --confidence FILE holds. Add that.")
    out, asked = user_path(out), {"confidence": confidence, "mask": mask, "novelty": novelty}
    layers = {name: user_path(path) for name, path in asked.items() if path is not None}
    writing = {"raw_scores": raw_scores, "map_unknown": map_unknown}
    scenes = _list_several(classifier, {"data": data, **flags}, NAME in str(out))
    names = [
        *list_data_files(classifier.config.get("data", {})),
        *([] if is_in_memory(data) else list_paths(data)),
        *scenes.values(),
    ]
    inputs = [path for path in map(user_path, names) if path.is_file()]
    inputs += [labels for path in inputs for labels in find_siblings(path)]
    again = partial(predict, run, device=device, backend=backend, **flags)
    again = partial(again, patchwise=patchwise, allow_unfamiliar=allow_unfamiliar)
    if scenes:
        again = partial(
            again, legend=legend, refiner=refiner, force=force, devices=devices, progress=progress
        )
        files = {"out": out, **layers}
        return predict_each(partial(again, **writing), scenes, files, force=force, inputs=inputs)
    task_class, share = find_task_class(classifier), partial(again, data, out=out)
    outputs = task_class.list_outputs(out, layers) if devices == 1 or is_main_process() else []
    with (
        claim_outputs(outputs, force=force, inputs=inputs) as claim,
        join_processes(device, devices, share) as world,
    ):
        with world.main_first():
            task = task_class.reopen(classifier, {"data": data, **flags})
        classifier.to(world.device)
        job = Job(
            classifier, world, progress, chosen, allow_unfamiliar, patchwise=patchwise, **writing
        )
        return {"out": str(out), **task.predict(job, out, layers, claim)}


def _list_several(classifier: Classifier, flags: Flags, even_one: bool) -> dict[str, str]:
    """Return the scenes to map by their names; none if there is only one, or images."""
    if not isinstance(classifier, SceneClassifier):
        return {}
    with without_notices():
        source = find_source(classifier, flags)
    scenes = list_paths(source.settings.source) if source.is_several or even_one else []
    return dict(zip(name_scenes(scenes), scenes, strict=True)) if scenes else {}
