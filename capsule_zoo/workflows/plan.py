"""From what the user asked to a run that is resolved and checked, with nothing written yet."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.kernels import require_backend
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model
from capsule_zoo.models.summary import backends_used
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import resolve
from capsule_zoo.registry.config import Sections, config_document, merge
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.scenes.opening import dataset_name
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.sources.opening import DataSettings, open_data
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.seeding import reseed
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World
from capsule_zoo.workflows.tasks.images import ImageTask
from capsule_zoo.workflows.tasks.interface import Task
from capsule_zoo.workflows.tasks.scenes import SceneTask

# What may differ when a run is resumed. That it is the same data is checked by its values.
_MOVABLE = {
    "data": ("source", "directory", "labels", "labels_key", "index_base", "labels_crs", "split"),
    "train": ("device", "backend", "compile", "tensorboard"),
}


@dataclass
class Plan:
    """A task, the untrained classifier for it, and the config that would make both again."""

    task: Task
    classifier: Classifier

    @property
    def settings(self) -> TrainSettings:
        """The options of the training loop."""
        return self.task.settings["train"]


def plan_run(sections: Sections, world: World) -> Plan:
    """Open the data, split it and build the model. Every bad input is refused here."""
    train = settings_from(TrainSettings, "train", sections.get("train", {}))
    require_backend(train.backend, world.device)
    data = settings_from(DataSettings, "data", sections.get("data", {}))
    if sections.get("data", {}).get("source") == "":
        raise InputError("--data is empty. Give a file, a folder or a data set's name.")
    source = _default_source(sections) if data.source is None else data.source
    data = replace(data, source=dataset_name(source) or source)
    labels_in_split = (data.split or "").lower().startswith("mask:")
    with world.main_first():
        found, dataset = open_data(data, sections, need_labels=not labels_in_split)
    is_scene = isinstance(found, Scene)
    blueprint = Blueprint.from_sections(
        sections, data_kind="scene" if is_scene else "image", backend=train.backend
    )
    components = blueprint.components | ({"dataset": dataset} if dataset else {})
    task: Task
    if isinstance(found, Scene):
        if "refiner" in sections:
            components["refiner"] = resolve("refiner", sections["refiner"])
        refiner = components.get("refiner")
        task = SceneTask(found, data, blueprint, sections, seed=train.seed, refiner=refiner)
    else:
        task = ImageTask(found, data, blueprint, sections, seed=train.seed)
    return planned(task, config_document(sections, components, task.settings), world)


def plan_with_stored_labels(sections: Sections, stored: Path, world: World) -> Plan:
    """Plan a format 1 run on the labels that it stored, if its label file now reads otherwise."""
    with suppress(InputError):
        plan = plan_run(sections, world)
        with np.load(stored) as archive:
            if np.array_equal(getattr(plan.task, "labels", ()), archive["labels"]):
                return plan
    plan = plan_run(merge(sections, {"data": {"labels": str(stored)}}), world)
    notice(f"The label file is no longer read as it was, so the run goes on with {stored}.")
    return plan


def planned(task: Task, config: dict[str, Any], world: World) -> Plan:
    """Build the task's classifier from its seed, on the device."""
    reseed(world.device, task.settings["train"].seed, "weights")
    classifier = task.classifier(config).to(world.device)
    world.copy_from_main(classifier)
    return Plan(task, classifier)


def rehearse(network: Model, samples: Samples, settings: TrainSettings, world: World) -> str:
    """Run a copy of the network on one batch, so that a refusal comes before any file is written.

    Returns the backends that its capsule layers use, or "none" if it has no such layer.
    """
    smallest = min(settings.batch_size, len(samples.order())) // world.size
    if smallest < 1:
        raise InputError(
            f"{world.size} processes cannot share batches of {settings.batch_size} from "
            f"{len(samples)} samples. Raise --batch-size, or lower --devices."
        )
    trial = copy.deepcopy(network).train()
    batch = samples.batch(samples.order()[:smallest], augment=True)
    try:
        with torch.no_grad(), backends_used(trial) as used:
            trial.loss(trial(batch.inputs, batch.labels), batch.labels, 0.0)
    except ValueError as error:
        if smallest > 1 or isinstance(error, InputError):
            raise
        raise InputError(
            f"This model cannot train on one sample at a time ({error}). Raise --batch-size."
        ) from error
    return "+".join(sorted(set(used.values()))) or "none"


def require_same_run(saved: Mapping[str, Any], now: Mapping[str, Any], origin: object) -> None:
    """Refuse options that would turn a resumed run into another one."""
    for section, values in now.items():
        if section in ("providers", "versions") or not isinstance(values, Mapping):
            continue
        if section not in saved:
            raise InputError(f"{origin}: this run has no {section}. Resume it without one.")
        for key, value in values.items():
            before = saved[section].get(key, value)
            if before != value and key not in _MOVABLE.get(section, ()):
                raise InputError(
                    f"{origin}: {section}.{key} is {before} in this run, and cannot become {value} "
                    f"on --resume. Leave it out, or start a new run with --config {origin}."
                )


def _default_source(sections: Sections) -> str:
    if "name" in sections.get("dataset", {}):
        return str(sections["dataset"]["name"])
    model = resolve("model", sections.get("model"), default=default_name("image model"))
    source = default_name(f"{model.cls.usual_data_kind()} dataset")
    notice(f"No --data was given, so the built-in '{source}' is used.")
    return source
