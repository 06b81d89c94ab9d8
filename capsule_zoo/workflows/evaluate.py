"""``evaluate``: test a saved run or any classified raster against labels."""

from typing import Any

from capsule_zoo._base.errors import InputError, each_notice_once
from capsule_zoo._base.files import StrPath, StrPaths, claim_outputs, list_paths, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.evaluation.designs import choose_design
from capsule_zoo.evaluation.truth import find_truth_column
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.reports.accuracy import list_report_outputs, write_accuracy_report
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.reopening import Flags
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import reopen_for_test
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.columns import list_designs
from capsule_zoo.scenes.labels.points import open_points
from capsule_zoo.sources.several import list_labels
from capsule_zoo.training.world import World, choose_device
from capsule_zoo.workflows.assess import count_agreement, estimate_from_sample
from capsule_zoo.workflows.class_maps import is_map, open_map, refuse_nodata

_READING_LABELS = ("labels", "labels_key", "index_base", "labels_crs")


@full_float32()
def evaluate(
    run: StrPath,
    data: StrPaths | None = None,
    *,
    design: str | None = None,
    report: StrPath | None = None,
    nodata: float | None = None,
    refiner: Spec | None = None,
    allow_unfamiliar: bool = False,
    assume_unseen: bool = False,
    force: bool = False,
    device: str = "auto",
    backend: str = "auto",
    progress: Progress = silent,
    **flags: Any,
) -> dict[str, Any]:
    """Return the figures of metrics.json for the run's own test set, or for other labels.

    For a probability sample the result has ``estimates`` of accuracy and area in place of ``test``.
    ``left_out`` counts the labelled samples that are not scored.

    Args:
        run: A run folder, its ``model.safetensors``, or any tool's classified raster.
        design: How the points in ``labels`` were drawn: ``stratified``, ``random`` or ``none``.
            A file from ``sample`` says so itself.
        report: An HTML page to write. Nothing else is written.
        nodata: A raster's value that means no data, if the file does not declare it.
        allow_unfamiliar: Score a scene even if its spectra lie far from the training scene's.
        assume_unseen: Do not look for training samples in ``data``.
        force: Replace an earlier ``report``.
        flags: Options that say how data is read, such as ``labels`` and ``data_dir``.
    """
    page = None if report is None else user_path(report)
    options = ReadOptions(**{name: flags.get(name) for name in _READING_LABELS})
    files = list_labels(list_paths(flags.get("labels")))
    if len(files) > 1 and (design or is_map(run)):
        raise InputError("--labels: a map or a sample is judged by one file. Pass just that.")
    labels = user_path(files[0]) if len(files) == 1 else None
    cube = {"data": data} | {name: flags[name] for name in flags if name not in _READING_LABELS}
    mapping = cube | {"refiner": refiner, "allow_unfamiliar": allow_unfamiliar}
    mapping |= {"device": device, "backend": backend}
    with claim_outputs(list_report_outputs(page), force=force), each_notice_once():
        classifier = None if is_map(run) else load(run, device=device, backend=backend)
        mapper = classifier if isinstance(classifier, SceneClassifier) else None
        points = open_points(labels, options) if labels and classifier is mapper else None
        kind = choose_design(labels or run, points, design)
        if points and kind:
            with open_map(run, nodata, progress, mapping) as classes:
                sought = None if assume_unseen and data else cube
                result = estimate_from_sample(classes, points, kind, mapper, sought)
        elif classifier is not None:
            refuse_nodata(run, nodata)
            chosen = resolve("refiner", refiner).build() if refiner is not None else None
            world = World(choose_device(device))
            job = Job(classifier, world, progress, chosen, allow_unfamiliar, assume_unseen)
            if points and not options.labels_key:
                flags["labels_key"] = find_truth_column(points)
            result = _test_run(run, job, {"data": data, **flags})
            if points and "uncertain" in list_designs(points.attributes):
                # They were picked where one model is weakest, so they would flatter any other.
                result = {k: v for k, v in result.items() if k not in ("baselines", "leakage")}
        elif labels is not None:
            with open_map(run, nodata, progress, mapping) as classes:
                result = count_agreement(classes, labels, points, options)
        else:
            raise InputError(
                f"{run}: is no run. If it is a map, pass its true classes to --labels."
            )
        if files:
            result = {"labels": ", ".join(map(str, files)), **result}
        if page is not None:
            write_accuracy_report(page, str(run), result)
    return result


def _test_run(run: StrPath, job: Job[Any], flags: Flags) -> dict[str, Any]:
    """Score the labelled samples that the run never learned from."""
    task = reopen_for_test(run, job, flags)
    findings = task.score(job)
    if findings.metrics["test"] is None:
        raise InputError(
            f"{run}: there is nothing to test on in {task.data.source}, as no labelled sample both "
            "has data and was held out of training. Pass other labelled data to --data or --labels."
        )
    names = {"model": job.classifier.config["model"]["name"], "data": task.data.source}
    return names | findings.metrics | {"left_out": findings.left_out}
