"""``evaluate``: test a saved run, never on the samples that it learned from."""

from typing import Any

from capsule_zoo._base.errors import InputError, each_notice_once
from capsule_zoo._base.files import StrPath
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.training.world import World, choose_device


@full_float32()
def evaluate(
    run: StrPath,
    data: StrPath | None = None,
    *,
    refiner: Spec | None = None,
    allow_unfamiliar: bool = False,
    assume_unseen: bool = False,
    device: str = "auto",
    backend: str = "auto",
    progress: Progress = silent,
    **flags: Any,
) -> dict[str, Any]:
    """Return the figures of metrics.json for the run's own test set, or for ``data``.

    Nothing is written. ``left_out`` counts the labelled samples that are not scored.

    Args:
        allow_unfamiliar: Score a scene even if its spectra lie far from the training scene's.
        assume_unseen: Do not look for training samples in ``data``.
        flags: Options that say how data is read, such as ``labels`` and ``data_dir``.
    """
    classifier = load(run, device=device, backend=backend)
    chosen = resolve("refiner", refiner).build() if refiner is not None else None
    world = World(choose_device(device))
    job = Job(classifier, world, progress, chosen, allow_unfamiliar, assume_unseen)
    with each_notice_once():
        task = find_task_class(classifier).reopen_for_test(run, job, {"data": data, **flags})
    findings = task.score(job)
    if findings.metrics["test"] is None:
        raise InputError(
            f"{run}: there is nothing to test on in {task.data.source}, as no labelled sample both "
            "has data and was held out of training. Pass other labelled data to --data or --labels."
        )
    names = {"model": classifier.config["model"]["name"], "data": task.data.source}
    return names | findings.metrics | {"left_out": findings.left_out}
