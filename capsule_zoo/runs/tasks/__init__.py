"""Scenes and images behind one interface. Only here is the kind of data asked for."""

from typing import Any

from capsule_zoo._base.errors import without_notices
from capsule_zoo._base.files import StrPath
from capsule_zoo.images import ImageData
from capsule_zoo.runs.classifier import Classifier, Job, SceneClassifier
from capsule_zoo.runs.reopening import Flags, find_source
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.runs.tasks.interface import AnyTask
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.runs.tasks.several import ScenesToTest, SeveralScenesTask
from capsule_zoo.sources.opening import Source
from capsule_zoo.training.world import World


def open_task(source: Source, world: World) -> AnyTask:
    """Open labelled data for a new run."""
    with world.main_first():
        if source.is_several:
            return SeveralScenesTask.open(source)
        data = source.open()
    return ImageTask(data) if isinstance(data, ImageData) else SceneTask(data)


def reopen_for_test(run: StrPath, job: Job[Any], flags: Flags) -> AnyTask | ScenesToTest:
    """Open labelled data, with all that the run never trained on as the test side."""
    classifier = job.classifier
    if isinstance(classifier, SceneClassifier):
        with without_notices():
            source = find_source(classifier, flags)
        if source.is_several or classifier.origin.scenes:
            return ScenesToTest.reopen(run, job, source, flags)
    return find_task_class(classifier).reopen_for_test(run, job, flags)


def find_task_class(classifier: Classifier) -> type[AnyTask]:
    """Return the class that opens data for a saved classifier."""
    return SceneTask if isinstance(classifier, SceneClassifier) else ImageTask
