"""The figures of ``explain``. A new one is a module here, and a line in ``FIGURES``."""

from collections.abc import Sequence
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo.reports.explain import band_importance, decoding, routing
from capsule_zoo.reports.explain.subjects import (
    MOST_SHOWN,
    ImageSubject,
    Sample,
    SceneSubject,
    Subject,
)
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.runs.tasks.reopened_scene import ReopenedScene

FIGURES = {
    "reconstructions": decoding.draw_reconstructions,
    "perturbations": decoding.draw_perturbations,
    "couplings": routing.draw_couplings,
    "votes": routing.draw_votes,
    "band-importance": band_importance.draw_band_importance,
}
_SUBJECTS: dict[type, Any] = {ImageTask: ImageSubject, ReopenedScene: SceneSubject}


def open_subject(
    run: StrPath, data: StrPath | None = None, *, samples: Sequence[Sample] = (), **flags: Any
) -> Subject:
    """Load a run with its own data or ``data``. Without ``samples``, take one of each class."""
    if len(samples) > MOST_SHOWN:
        raise InputError(f"--sample is given {len(samples)} times. Give it {MOST_SHOWN} at most.")
    classifier = load(run)
    task = find_task_class(classifier).reopen(classifier, {"data": data, **flags})
    if is_own := task.was_learned_by(classifier):
        task = task.restore_split(run, classifier)
    return _SUBJECTS[type(task)].from_task(task, classifier, samples, is_own)
