"""Checkpoints, and what ``train --resume`` checks and mends before it goes on."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.yamlfiles import read_mapping, write_yaml
from capsule_zoo.models.instances import find_instance_name
from capsule_zoo.registry.config import Sections, merge, read_config
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.reopening import read_array
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.saved import load, read_tensors, write_tensors
from capsule_zoo.runs.supplied import Supplied
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.training.loop import State, add_prefix, take_prefixed
from capsule_zoo.training.world import World
from capsule_zoo.workflows.plan import Plan

_PATHS = ("source", "directory", "labels", "legend", "split")
# What may differ when a run is resumed. That it is the same data is checked by its values.
_MOVABLE = {
    "data": (*_PATHS, "labels_key", "index_base", "labels_crs"),
    "train": ("init", "device", "backend", "compile", "tensorboard"),
}


def write_checkpoint(plan: Plan, folder: Path, fingerprint: str, state: State) -> None:
    """Replace the checkpoint, and bring history.csv up to date."""
    features = add_prefix("preprocessor", plan.job.classifier.preprocessor.state_dict())
    header = {"facts": state.facts, "data": fingerprint, "layout": _describe_layout(plan.job.world)}
    header["rate_factors"] = plan.job.classifier.network.rate_factors
    write_tensors(folder / files.CHECKPOINT, state.tensors | features, header)
    files.write_history(folder, state.facts["history"])


def _describe_layout(world: World) -> dict[str, int | str]:
    threads = torch.get_num_threads()
    return {"processes": world.size, "threads": threads, "device": world.device.type}


def read_run_config(folder: Path) -> Sections:
    """Read the run's config. One that was cut short may still parse, so it is restored first."""
    path = folder / files.CONFIG
    if not path.is_file():
        raise InputError(f"{folder}: holds no run to resume. Start one with --out {folder}.")
    if b"\nversions:" not in path.read_bytes():
        if not (folder / files.MODEL).exists():
            raise InputError(f"{path}: is cut short. Copy it again, or start a run with --out.")
        with files.claim_run(folder, force=True):
            write_yaml(path, read_tensors(folder / files.MODEL)[1]["config"])
        notice(f"{path} was damaged, and has been restored from the model.")
    return read_config(path)


def require_same_objects(folder: Path, supplied: Supplied) -> str | None:
    """Refuse to go on without what Python gave the run. Return its own module's name, if any."""
    try:
        saved = read_mapping(folder / files.CONFIG)
    except InputError:  # It is mended, or refused, when it is read.
        return None
    before, now = saved.get("supplied") or {}, supplied.describe()
    if "versions" in saved and before.keys() != now.keys():
        raise InputError(
            f"{folder}: was given {', '.join(before) or 'no objects'} from Python, and now "
            f"{', '.join(now) or 'none'}. Call capsule_zoo.train as before, with resume= for out=."
        )
    return find_instance_name(saved)


def read_intact_metrics(folder: Path) -> dict[str, Any] | None:
    """Return a finished run's metrics, unless a file that can be rebuilt is damaged."""
    metrics = files.read_metrics(folder)
    archives = [folder / name for name in (files.SPLIT, files.LABELS)]
    if metrics is None or any(p.exists() and not zipfile.is_zipfile(p) for p in archives):
        return None
    read_tensors(folder / files.MODEL)  # Nothing can rebuild a damaged model, so name it now.
    return metrics


def keep_stored_labels(sections: Sections, folder: Path, world: World) -> Sections:
    """Point a format 1 run at the labels that it stored, if its label file now reads otherwise."""
    stored = folder / files.LABELS
    if read_mapping(folder / files.CONFIG)["format_version"] > 1 or not zipfile.is_zipfile(stored):
        return sections
    with suppress(InputError):
        request = RunRequest.from_sections(sections)
        task = open_task(request.source, world)
        task = task.divide(request, request.choose_model(task.kind, world.device))
        if np.array_equal(getattr(task.data, "labels", ()), read_array(stored, "labels")):
            return sections
    notice(f"The label file is no longer read as it was, so the run goes on with {stored}.")
    return merge(sections, {"data": {"labels": str(stored)}})


def restore_run(plan: Plan, folder: Path) -> State | None:
    """Refuse a plan that is another run's. Else load the checkpoint, or the trained model."""
    saved = read_mapping(folder / files.CONFIG)
    _require_same_options(saved, plan.config, folder / files.CONFIG)
    plan.config["command"] = saved.get("command", plan.config["command"])
    classifier, checkpoint = plan.job.classifier, folder / files.CHECKPOINT
    other_data = InputError(
        f"{folder}: was trained on other data, labels or split than those found now. Point "
        "--data and --labels at the original files, or start a new run with --out. If they are "
        f"unchanged, pass the labels as they were: --labels {folder / files.LABELS}"
    )
    if files.is_trained(folder):
        trained = load(folder)
        before, now = trained.origin, classifier.origin
        if not is_same_data(before.trained_on, now.trained_on) or before.split_key != now.split_key:
            raise other_data
        classifier.load_state_dict(trained.state_dict())
    if not checkpoint.exists():
        return None
    tensors, header = read_tensors(checkpoint)
    if not is_same_data(header.get("data"), plan.fingerprint):
        raise other_data
    layout_now = _describe_layout(plan.job.world)
    began = layout_now | header["layout"]  # format 1 names no device
    if began != layout_now:
        layout = "{device}, in {processes} process(es) of {threads} thread(s)".format(**began)
        notice(f"The run began on {layout}, so it will not repeat an unbroken one exactly.")
    classifier.preprocessor.load_state_dict(take_prefixed("preprocessor", tensors))
    # The optimiser's moments are stored in the order of the groups that these factors make.
    network = classifier.network
    network.rate_factors = header.get("rate_factors", network.list_format_1_rate_factors())
    return State(tensors, header["facts"])


def _require_same_options(saved: dict[str, Any], config: dict[str, Any], path: Path) -> None:
    for section, values in config.items():
        if section in ("providers", "versions", "supplied") or not isinstance(values, dict):
            continue
        if section not in saved:
            raise InputError(f"{path}: this run has no {section}. Resume it without one.")
        for key, value in values.items():
            before = saved[section].get(key, value)
            if before != value and key not in _MOVABLE.get(section, ()):
                raise InputError(
                    f"{path}: {section}.{key} is {before} in this run, and cannot become {value} "
                    f"on --resume. Leave it out, or start a new run with --config {path}."
                )
