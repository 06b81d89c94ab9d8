"""The scikit-learn estimator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath
from capsule_zoo._base.progress import silent
from capsule_zoo.contracts import InputShape
from capsule_zoo.estimator.inputs import ImageLayout, as_pixels
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry import SLOTS
from capsule_zoo.registry.components import Spec
from capsule_zoo.registry.config import (
    Sections,
    config_document,
    merge,
    model_sections,
    sections_from,
)
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.flags import sections_from_flags
from capsule_zoo.runs.mapping import network_tiles
from capsule_zoo.scenes.opening import open_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.devices import choose_device
from capsule_zoo.training.loop import Trainer
from capsule_zoo.training.seeding import own_randomness
from capsule_zoo.training.world import World
from capsule_zoo.workflows.plan import planned
from capsule_zoo.workflows.tasks.images import ImageTask, score_images
from capsule_zoo.workflows.tasks.interface import Task
from capsule_zoo.workflows.tasks.scenes import SceneTask

_DATA_OPTIONS = ("cube_key", "axes", "drop_bands", "validation")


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

    def __init__(
        self,
        model: Spec | None = None,
        *,
        scene: StrPath | Scene | NDArray[Any] | None = None,
        frontend: Spec | None = None,
        routing: Spec | None = None,
        squash: Spec | None = None,
        decoder: Spec | None = None,
        loss: Spec | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        options: Mapping[str, Any] | None = None,
        image_shape: InputShape | None = None,
        device: str = "auto",
        backend: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.model = model
        self.scene = scene
        self.frontend = frontend
        self.routing = routing
        self.squash = squash
        self.decoder = decoder
        self.loss = loss
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.options = options
        self.image_shape = image_shape
        self.device = device
        self.backend = backend
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> "CapsuleClassifier":
        """Train a new network on all of ``X``."""
        samples, targets = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(targets)
        classes, indices = np.unique(targets, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y holds only one class, and a classifier needs two.")
        sections = self._sections()
        world = World(choose_device(sections["train"]["device"]))
        is_scene = self.scene is not None
        backend = sections["train"]["backend"]
        blueprint = Blueprint.from_sections(
            sections, data_kind="scene" if is_scene else "image", backend=backend
        )
        if blueprint.model.cls.for_scenes and not is_scene and samples.shape[1:] == (2,):
            raise InputError(
                "X looks like the rows and columns of pixels. Pass their cube as scene."
            )
        data = settings_from(DataSettings, "data", sections.get("data", {}), {"split": "all"})
        seed = int(sections["train"]["seed"])
        with own_randomness(world.device):
            task: Task
            if is_scene:
                scene = self._labelled_scene(data, samples, indices)
                task = SceneTask(scene, data, blueprint, sections, seed=seed)
            else:
                self.layout_ = self._fitting_layout(samples, blueprint, len(classes))
                images = ImageSet(self.layout_.apply(samples), indices)
                found = ImageData(images, {}, tuple(range(len(classes))), source="X")
                task = ImageTask(found, data, blueprint, sections, seed=seed)
            config = config_document(sections, blueprint.components, task.settings)
            plan = planned(task, config, world)
            train, validation = task.samples(plan.classifier, world)
            trainer = Trainer(
                plan.classifier.network, train, plan.settings, world, validation=validation
            )
            trainer.run()
        self.classes_, self.model_, self.history_ = classes, plan.classifier.eval(), trainer.history
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class with the highest score."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the scores divided by their sum. They rank well, but are not calibrated."""
        check_is_fitted(self, "model_")
        samples = validate_data(self, X, reset=False, allow_nd=True)
        world = World(next(self.model_.parameters()).device)
        if self.model_.sensor is None:
            images = ImageSet(self.layout_.apply(samples), np.zeros((len(samples), 0), np.int64))
            scores = score_images(self.model_, images, world, silent, "").numpy()
        else:
            scores = self._score_pixels(samples, world)
        floored = np.maximum(scores.astype(np.float64), 1e-30)
        return floored / floored.sum(axis=1, keepdims=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = self.scene is None
        return tags

    def _sections(self) -> Sections:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = int(check_random_state(seed).randint(2**31))
        names = ("epochs", "batch_size", "learning_rate", "device", "backend")
        given = sections_from(self.options or {})
        unused: list[str] = [kind for kind in ("refiner", "dataset") if kind in given]
        unused += [f"data.{key}" for key in given.get("data", {}) if key not in _DATA_OPTIONS]
        if unused:
            raise InputError(f"options: {unused[0]} has no effect in an estimator. Leave it out.")
        return merge(
            model_sections(self.model),
            sections_from({kind: getattr(self, kind) for kind in SLOTS}),
            sections_from_flags({"seed": seed} | {name: getattr(self, name) for name in names}),
            given,
        )

    def _fitting_layout(self, X: NDArray[Any], blueprint: Blueprint, classes: int) -> ImageLayout:
        layout = ImageLayout.fit(X, self.image_shape)
        if blueprint.fits(layout.shape, classes):
            return layout
        _, height, width = np.maximum(
            layout.shape, blueprint.model.cls.default_input_shape
        ).tolist()
        notice(f"The images are too small for the model, so they are enlarged to {height}x{width}.")
        return replace(layout, size=(height, width))

    def _labelled_scene(self, data: DataSettings, X: NDArray[Any], indices: NDArray[Any]) -> Scene:
        source = Scene(self.scene) if isinstance(self.scene, np.ndarray) else self.scene
        if source is None or (isinstance(source, Scene) and len(source.cube.shape) != 3):
            raise InputError("scene must be a file, a name or a (rows, cols, bands) array.")
        self.scene_ = open_scene(source, data.read_options, with_labels=False)
        rows, cols = as_pixels(X, self.scene_.shape[:2]).T
        labels = np.zeros(self.scene_.shape[:2], np.int32)
        labels[rows, cols] = indices + 1
        if (clash := labels[rows, cols] != indices + 1).any():
            pixel = [int(rows[clash][0]), int(cols[clash][0])]
            raise InputError(f"X: pixel {pixel} is given twice, with different classes. Drop one.")
        return replace(self.scene_, labels=labels, class_names={})

    def _score_pixels(self, X: NDArray[Any], world: World) -> NDArray[np.float32]:
        rows, cols = as_pixels(X, self.scene_.shape[:2]).T
        wanted = np.zeros(self.scene_.shape[:2], bool)
        wanted[rows, cols] = True
        scores = np.zeros((len(rows), len(self.classes_)), np.float32)
        learned = np.array(self.model_.class_ids) - 1
        for tile in network_tiles(self.model_, self.scene_, world, silent, only=wanted):
            down, across = rows - tile.rows.start, cols - tile.cols.start
            height, width = tile.valid.shape
            inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
            if not tile.valid[down[inside], across[inside]].all():
                raise InputError("X: the cube has no data at some of these pixels. Drop them.")
            scores[np.ix_(inside, learned)] = tile.scores[down[inside], across[inside]]
        return scores
