"""What training, evaluating, predicting and explaining need of data, a scene or images alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from torch import nn

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import Claim, Output, StrPath
from capsule_zoo.images import ImageData
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.runs.classifier import ClassifierT, Job
from capsule_zoo.runs.layers import Layers
from capsule_zoo.runs.reopening import Flags
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import Split
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.sources.fingerprints import is_fingerprint_of
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.settings import TrainSettings


@dataclass(frozen=True)
class Recipe:
    """The settings that a run is trained with. Each field is a section of its config."""

    train: TrainSettings


@dataclass
class Findings:
    """What a test shows.

    Attributes:
        metrics: Its entries of metrics.json.
        exhibits: What the report draws besides.
        figures: By file name, the functions that write pictures into the run folder.
        left_out: How many labelled samples were ``trained_on``, and how many have ``no_data``.
    """

    metrics: dict[str, Any] = field(default_factory=dict)
    exhibits: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Callable[[Path], None]] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)


RecipeT = TypeVar("RecipeT", bound=Recipe)
_NO_SAMPLES = np.zeros(0, bool)


@dataclass(frozen=True, eq=False)
class Divided(Protocol):
    """Data to classify.

    Attributes:
        split: Masks over its parts, which are empty until it is divided.
        split_name: The ``--split`` that made them.
    """

    data: Scene | ImageData
    _: KW_ONLY
    split: Split = field(default=Split(_NO_SAMPLES, _NO_SAMPLES, _NO_SAMPLES))
    split_name: str = ""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of samples on each side."""
        return {side: int(mask.sum()) for side, mask in vars(self.split).items()}


class Task(Divided, Protocol[RecipeT, ClassifierT]):
    """The data of a new run."""

    kind: ClassVar[str]

    @property
    def fingerprint(self) -> str:
        """Identifies the data and its training side, so that a run resumes on no other."""

    @property
    def test_fingerprint(self) -> str | None:
        """Identifies the test side; None if it is empty."""

    # The steps of a new run, in order.

    def divide(self, request: RunRequest, blueprint: Blueprint) -> Self:
        """Split the labelled samples."""

    def choose_recipe(self, request: RunRequest, blueprint: Blueprint) -> RecipeT:
        """Choose the settings that were left open. Test labels have no say in it."""

    def adapt_model(self, request: RunRequest, blueprint: Blueprint, recipe: RecipeT) -> Blueprint:
        """Set those of the model's options that follow from the recipe."""
        return blueprint

    def fit_features(self, recipe: RecipeT) -> nn.Module:
        """Return the preprocessor, which turns a sample into what the network reads."""
        return nn.Identity()

    def build_classifier(
        self, preprocessor: Any, blueprint: Blueprint, config: dict[str, Any]
    ) -> ClassifierT:
        """Put an untrained network behind what ``fit_features`` returned."""

    def cut_samples(self, job: Job[ClassifierT], recipe: RecipeT, side: Mask) -> Samples:
        """Return one side of the split, as the training loop takes it."""

    def calibrate(self, job: Job[ClassifierT], recipe: RecipeT, train: Samples) -> None:
        """Fit whatever tells how far the trained network can be trusted."""

    def write_split(self, folder: Path) -> None:
        """Record which samples are on which side."""

    def score(self, job: Job[ClassifierT]) -> Findings:
        """Test on the test side. Every process calls this, and the main one gets the findings."""


class ReopenedTask(Divided, Protocol[ClassifierT]):
    """Data for a saved run. ``flags`` name it, or else it is the run's own."""

    @classmethod
    def reopen(cls, classifier: ClassifierT, flags: Flags, *, with_labels: bool = False) -> Self:
        """Open data that this classifier can take."""

    @classmethod
    def test(cls, run: StrPath, job: Job[ClassifierT], flags: Flags) -> tuple[str, Findings]:
        """Score all labelled samples that the run never trained on. Return the data's name too."""

    @classmethod
    def reopen_to_sign(cls, run: StrPath, classifier: ClassifierT) -> Self:
        """Open the own data of a format 1 run, which stored no signatures of its samples."""
        try:
            return cls.reopen(classifier, {})
        except InputError as error:
            raise InputError(
                f"{run}: its training samples cannot be told from others, as this older run needs "
                f"its own data for that, and {classifier.config['data']['source']} is gone or has "
                "changed. Put that back, or add --assume-unseen if none of these was trained on."
            ) from error

    @classmethod
    def sign_origin(cls, run: StrPath, classifier: ClassifierT) -> Any:
        """Return a format 1 run's origin, with the signatures that its own data gives."""

    def was_learned_by(self, classifier: ClassifierT) -> bool:
        """Whether this is the very cube or set of images that it was trained on."""
        return is_fingerprint_of(classifier.origin.trained_on, self.data)

    def restore_split(self, run: StrPath, classifier: ClassifierT) -> Self:
        """Give the run's own data the split and the labels that the run used."""

    def sample_test_side(self, job: Job[ClassifierT], most: int) -> Samples:
        """Return at most so many test samples, drawn at random. Their labels mean nothing."""

    @staticmethod
    def list_outputs(out: Path, layers: Layers) -> list[Output]:
        """Return the files that ``predict`` would write, or refuse what it cannot."""

    def predict(
        self, job: Job[ClassifierT], out: Path, layers: Layers, claim: Claim
    ) -> dict[str, Any]:
        """Write every sample's class, and return how many of each there are."""


AnyTask = Task[Any, Any]


def tell_of_inherited(count: int) -> None:
    """Say how many test samples are not scored because of the weights that a run began with."""
    if count:
        notice(
            f"{count:,} test samples are not scored, as the weights that this run started from "
            "have learned from them. The earlier run's --split and --seed would keep them apart."
        )


@contextmanager
def optional_step(what: str, metrics: dict[str, Any]) -> Iterator[None]:
    """Let no failure of a baseline, figure or report cost the run. It is noted in ``metrics``."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        metrics.setdefault("failed", {})[what] = cause
        notice(f"The {what} could not be made ({cause}). Models and accuracies are not affected.")
