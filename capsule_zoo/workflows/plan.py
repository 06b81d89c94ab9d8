"""A run that is resolved and checked, with nothing written yet."""

import importlib.util
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import user_path
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.config import config_document
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.inheriting import PRETRAINED
from capsule_zoo.runs.request import RunRequest, command_words
from capsule_zoo.runs.tasks.interface import AnyTask, Recipe
from capsule_zoo.sources.fingerprints import fingerprint
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.loop import Callback
from capsule_zoo.training.trials import try_network


@dataclass(frozen=True)
class TrainingSet:
    """The samples to fit to, and the backends that the capsule layers used on a few of them."""

    train: Samples
    validation: Samples | None
    backend: str


@dataclass(frozen=True)
class Plan:
    """Divided data, the recipe for it, and the classifier to train on its device."""

    task: AnyTask
    recipe: Recipe
    job: Job[Any]
    optimizer: Optimizer | None = None
    callbacks: Sequence[Callback] = ()

    @property
    def fingerprint(self) -> str:
        """Identifies the training data, and that of the weights which the run starts from."""
        earlier = [fingerprint([origin.signatures]) for origin in self.job.classifier.earlier]
        return "".join([self.task.fingerprint, *earlier])

    @property
    def config(self) -> dict[str, Any]:
        """What would make this plan again."""
        return self.job.classifier.config

    def cut_training_set(self) -> TrainingSet:
        """Cut the samples, and refuse whatever would go wrong in training on them."""
        task, settings, split = self.task, self.recipe.train, self.task.split
        if settings.patience and not split.validation.any():
            raise InputError("train.patience needs a validation set. Add --validation 10%.")
        if settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs that package: pip install tensorboard")
        train, validation = task.cut_samples(self.job, self.recipe, split.train), None
        if split.validation.any():
            validation = task.cut_samples(self.job, self.recipe, split.validation)
        backend = try_network(self.job.classifier.network, train, settings, self.job.world)
        return TrainingSet(train, validation, backend)


def describe_run(
    request: RunRequest, task: AnyTask, blueprint: Blueprint, recipe: Recipe
) -> dict[str, Any]:
    """Return the content of config.yaml."""
    others = {"dataset": request.source.dataset, "refiner": request.refiner}
    components = blueprint.components | {kind: c for kind, c in others.items() if c is not None}
    data = replace(request.source.settings, split=task.split_name).anchored()
    config = config_document(request.sections, components, {"data": data, **vars(recipe)})
    if recipe.train.init not in (None, PRETRAINED):
        config["train"]["init"] = str(user_path(str(recipe.train.init)).absolute())
    if supplied := request.supplied.describe():
        return config | {"supplied": supplied, "command": "capsule_zoo.train"}
    words = ["capsule-zoo", "train", *command_words(request.sections)]
    return config | {"command": shlex.join(words)}
