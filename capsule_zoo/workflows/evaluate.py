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
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.columns import list_designs
from capsule_zoo.scenes.labels.points import PointFile, open_points
from capsule_zoo.sources.several import list_labels
from capsule_zoo.training.world import World, choose_device
from capsule_zoo.workflows.assess import assess_map, place_training_pixels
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
    same_ids: bool = False,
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
        same_ids: Do not check that labels with bare ids number the classes as the map does.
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
        if classifier is not None and kind is None:
            refuse_nodata(run, nodata)
            chosen = resolve("refiner", refiner).build() if refiner is not None else None
            world = World(choose_device(device))
            trust = {"assume_unseen": assume_unseen, "same_ids": same_ids}
            job = Job(classifier, world, progress, chosen, allow_unfamiliar, **trust)
            result = _test_run(run, job, {"data": data, **flags}, points)
        elif labels is None:
            raise InputError(f"{run}: is no run. If it is a map, pass its truth to --labels.")
        else:
            # A run that kept the user's own ids has given no cause for doubt.
            check_ids = not same_ids and (mapper is None or mapper.origin.ids_from_names)
            with open_map(run, nodata, progress, mapping) as classes:
                trained = None
                if mapper and not (assume_unseen and data):
                    trained = place_training_pixels(mapper, cube, classes.grid)
                result = assess_map(classes, labels, points, options, kind, trained, check_ids)
        if files:
            result = {"labels": ", ".join(map(str, files)), **result}
        if page is not None:
            write_accuracy_report(page, str(run), result)
    return result


def _test_run(
    run: StrPath, job: Job[Any], flags: Flags, points: PointFile | None
) -> dict[str, Any]:
    """Score the labelled samples that the run never learned from."""
    if points and not flags.get("labels_key"):
        flags = {**flags, "labels_key": find_truth_column(points)}
    source, findings = find_task_class(job.classifier).test(run, job, flags)
    if findings.metrics["test"] is None:
        raise InputError(
            f"{run}: there is nothing to test on in {source}, as no labelled sample both "
            "has data and was held out of training. Pass other labelled data to --data or --labels."
        )
    if points and "uncertain" in list_designs(points.attributes):
        # They were picked where one model is weakest, so they would flatter any other.
        findings.metrics.pop("baselines", None)
        findings.metrics.pop("leakage", None)
    names = {"model": job.classifier.config["model"]["name"], "data": source}
    return names | findings.metrics | {"left_out": findings.left_out}
