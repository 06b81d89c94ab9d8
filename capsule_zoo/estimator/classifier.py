"""The scikit-learn estimator."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo.contracts import InputShape
from capsule_zoo.estimator.layouts import ImageLayout, PixelLayout
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.registry import SLOTS
from capsule_zoo.registry.components import Spec
from capsule_zoo.registry.config import Sections, merge, sections_from
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.request import RunRequest, layers_from_arguments
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.sources.opening import DataSettings, Source
from capsule_zoo.training.loop import Trainer
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World, choose_device, own_randomness
from capsule_zoo.workflows.train import plan_run

_DATA_OPTIONS = ("cube_key", "axes", "drop_bands", "validation")


@dataclass(eq=False, repr=False)
class CapsuleClassifier(ClassifierMixin, BaseEstimator):
    """A capsule network that classifies images, or the pixels of a scene. It writes no file.

    Without ``scene``, ``X`` holds images: ``(n, height, width)``, with channels first or last, or
    flat. Values are scaled to [0, 1] by the training set's range, and images too small for the
    model are enlarged. With ``scene``, ``X`` holds each pixel's row and column, and any labels
    in the scene's file are never read.

    Args:
        model: Like the other components: a name, a mapping with options, or a class. None takes
            the default, as it does for ``epochs``, ``batch_size`` and ``learning_rate``.
        scene: A file, a data set's name, a ``Scene``, or a ``(rows, cols, bands)`` array.
        options: What ``--set`` gives, such as ``{"preprocess.components": 20}``.
        image_shape: The channels, height and width of ``X``'s samples, where they are flat.

    Attributes:
        classes_: The labels, ascending.
        model_: The trained module. Its scores follow ``classes_``, and it takes images once
            they are scaled and laid out.
        history_: A row for each epoch.
    """

    model: Spec | None = None
    _: KW_ONLY
    scene: StrPath | Scene | NDArray[Any] | None = None
    frontend: Spec | None = None
    routing: Spec | None = None
    squash: Spec | None = None
    decoder: Spec | None = None
    loss: Spec | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    options: Mapping[str, Any] | None = None
    image_shape: InputShape | None = None
    device: str = "auto"
    backend: str = "auto"
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike) -> "CapsuleClassifier":
        """Train a new network on all of ``X``."""
        samples, targets = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(targets)
        classes, indices = np.unique(targets, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y holds only one class, and a classifier needs two.")
        sections = self._gather_sections()
        data = settings_from(DataSettings, "data", sections.get("data", {}), {"split": "all"})
        train = settings_from(TrainSettings, "train", sections["train"])
        request = RunRequest(sections, Source(data), train)
        world = World(choose_device(train.device))
        self.layout_: ImageLayout | PixelLayout
        with own_randomness(world.device), full_float32():
            if self.scene is None:
                blueprint = request.choose_model("image", world.device)
                layout = ImageLayout.fit(samples, self.image_shape)
                self.layout_ = layout.suit(blueprint, len(classes))
            else:
                self.layout_ = PixelLayout.from_source(self.scene, data.read_options)
            plan = plan_run(self.layout_.make_task(samples, indices), request, world)
            cut, classifier = plan.cut_training_set(), plan.job.classifier
            trainer = Trainer(classifier.network, plan.recipe.train, world)
            self.history_ = trainer.fit(cut.train, cut.validation).history
        self.classes_, self.model_ = classes, classifier.eval()
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class with the highest score."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    @full_float32()
    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the scores divided by their sum. They rank well, but are not calibrated."""
        check_is_fitted(self, "model_")
        samples = validate_data(self, X, reset=False, allow_nd=True)
        world = World(next(self.model_.parameters()).device)
        scores = self.layout_.score(Job(self.model_, world), samples, len(self.classes_))
        floored = np.maximum(scores.astype(np.float64), 1e-30)
        return floored / floored.sum(axis=1, keepdims=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = self.scene is None
        return tags

    def _gather_sections(self) -> Sections:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = int(check_random_state(seed).randint(2**31))
        names = ("epochs", "batch_size", "learning_rate", "device", "backend")
        given = sections_from(self.options or {})
        unused: list[str] = [kind for kind in ("refiner", "dataset") if kind in given]
        unused += [f"data.{key}" for key in given.get("data", {}) if key not in _DATA_OPTIONS]
        if unused:
            raise InputError(f"options: {unused[0]} has no effect in an estimator. Leave it out.")
        arguments = {name: getattr(self, name) for name in ("model", "options", *SLOTS, *names)}
        return merge(*layers_from_arguments(arguments | {"seed": seed}))
