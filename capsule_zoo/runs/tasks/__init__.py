"""Scenes and images behind one interface. Only here is the kind of data asked for."""

from capsule_zoo.images import ImageData
from capsule_zoo.runs.classifier import Classifier, SceneClassifier
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.runs.tasks.interface import AnyTask
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.sources.opening import Source
from capsule_zoo.training.world import World


def open_task(source: Source, world: World) -> AnyTask:
    """Open labelled data for a new run."""
    with world.main_first():
        data = source.open()
    return ImageTask(data) if isinstance(data, ImageData) else SceneTask(data)


def find_task_class(classifier: Classifier) -> type[AnyTask]:
    """Return the class that opens data for a saved classifier."""
    return SceneTask if isinstance(classifier, SceneClassifier) else ImageTask
