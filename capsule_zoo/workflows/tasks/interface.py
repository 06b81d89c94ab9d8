"""What a run needs from its data, whether that is a scene or images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from capsule_zoo._base.errors import notice
from capsule_zoo._base.progress import Progress
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.world import World


@dataclass
class Findings:
    """The entries of metrics.json that a test gives, and what the report draws besides."""

    metrics: dict[str, Any] = field(default_factory=dict)
    exhibits: dict[str, Any] = field(default_factory=dict)


@contextmanager
def optional_step(what: str, metrics: dict[str, Any]) -> Iterator[None]:
    """Let no failure of a baseline, figure or report cost the run. It is noted in ``metrics``."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        metrics.setdefault("failed", {})[what] = cause
        notice(f"The {what} could not be made ({cause}). Models and accuracies are not affected.")


class Task(Protocol):
    """Data that has been split, with the settings that were resolved for it.

    Attributes:
        settings: The settings dataclasses by config section, ``train`` among them.
        fingerprint: Identifies the training data, so that a run resumes on no other.
    """

    settings: dict[str, Any]
    fingerprint: str

    def classifier(self, config: dict[str, Any]) -> Classifier:
        """Build the untrained model, and fit its preprocessing."""

    def samples(self, classifier: Classifier, world: World) -> tuple[Samples, Samples | None]:
        """Return the training and validation samples."""

    def write_split(self, folder: Path) -> None:
        """Record which samples are on which side."""

    def test(
        self, classifier: Classifier, folder: Path, world: World, progress: Progress
    ) -> Findings:
        """Score the trained model. Every process calls this; the main one gets the findings."""
