"""A classifier at work."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.maps.refiner import Refiner
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.training.world import World

ClassifierT = TypeVar("ClassifierT", bound=Classifier)


@dataclass(frozen=True)
class Job(Generic[ClassifierT]):
    """A classifier, the processes that run it, whom they report to, and any refiner of its maps."""

    classifier: ClassifierT
    world: World
    progress: Progress = silent
    refiner: Refiner | None = None


AnyJob = Job[Any]
