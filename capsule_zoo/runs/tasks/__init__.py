"""Scenes and images behind one interface. Only here is the kind of data asked for."""

from dataclasses import replace
from typing import Any

from capsule_zoo.images import ImageData
from capsule_zoo.runs.classifier import Classifier, SceneClassifier
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.runs.tasks.interface import AnyTask, ReopenedTask
from capsule_zoo.runs.tasks.reopened_scene import ReopenedScene
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.sources.opening import Source
from capsule_zoo.sources.survey import survey_scenes
from capsule_zoo.training.world import World


def open_task(source: Source, world: World) -> AnyTask:
    """Open labelled data for a new run."""
    with world.main_first():
        if source.is_several:
            sheets = survey_scenes(source)
            return SceneTask(replace(sheets[0].grid, source=source.settings.title), sheets)
        data = source.open()
    return ImageTask(data) if isinstance(data, ImageData) else SceneTask(data, [Sheet(data)])


def find_task_class(classifier: Classifier) -> type[ReopenedTask[Any]]:
    """Return the class that opens data for a saved classifier."""
    return ReopenedScene if isinstance(classifier, SceneClassifier) else ImageTask
