"""A network with all that it needs to predict: one class for images, and one for scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.contracts import InputShape, Output
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.refiner import Refiner
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model, require_input_shape
from capsule_zoo.registry.config import Sections, config_document
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.labels.legend import read_legend
from capsule_zoo.scenes.scene import Colour
from capsule_zoo.scenes.transfer.training_scene import TrainingScene
from capsule_zoo.scenes.trust.gauge import Gauge
from capsule_zoo.training.world import World


class Classifier(nn.Module):
    """A network with its preprocessing: images in [0, 1] or stored cube values in, scores out.

    Attributes:
        class_ids: The user's id of each column of ``scores``, ascending.
        class_names: The names of those that have one.
        config: The run's config.
        origin: What it remembers of its training data, to hold other data against.
        earlier: The same for each run whose weights it started from.
    """

    def __init__(
        self,
        preprocessor: nn.Module,
        network: Model,
        class_ids: Sequence[int],
        class_names: Mapping[int, str],
        config: Mapping[str, Any],
        origin: "TrainingImages | TrainingScene",
    ) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.network = network
        self.class_ids = tuple(int(value) for value in class_ids)
        self.class_names = {int(key): str(name) for key, name in class_names.items()}
        self.config = dict(config)
        self.origin = origin
        self.earlier: list[Any] = []

    @property
    def input_shape(self) -> InputShape:
        """Channels, height and width of what ``forward`` takes."""
        return self.network.input_shape

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        return self.network(self.features(inputs), labels)

    def features(self, inputs: Tensor) -> Tensor:
        """Return what the network reads."""
        require_input_shape(inputs, self.input_shape)
        return self.preprocessor(inputs)

    def adopt_legend(self, path: Path) -> None:
        """Colour its maps by a legend."""
        raise InputError(f"--legend {path}: colours a scene's map, and this model is for images.")

    def draw_inputs(self, count: int) -> Tensor:
        """Return random inputs in the range that it was trained on."""
        generator = torch.Generator().manual_seed(count)
        return torch.rand(count, *self.input_shape, generator=generator)


@dataclass
class TrainingImages:
    """What a model remembers of its images; nothing if it was only built.

    Attributes:
        trained_on: A fingerprint of the set.
        held_out: A fingerprint of which of them were kept for testing.
        signatures: A digest of each of the others. Format 1 has none.
        standardised: Whether they had a scale of the program's own, and not [0, 1].
    """

    trained_on: str | None = None
    held_out: str | None = None
    signatures: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    standardised: bool = False

    @property
    def split_key(self) -> object:
        """Equal for two models that divided the same data alike."""
        return self.held_out


class ImageClassifier(Classifier):
    """Classifies images, which its network reads as they are."""

    origin: TrainingImages

    @classmethod
    def from_network(cls, network: Model, blueprint: Blueprint, asked: Sections) -> Self:
        """Return one that knows no data, with classes numbered from 0."""
        config = config_document(asked, blueprint.components, {})
        return cls(nn.Identity(), network, range(network.num_classes), {}, config, TrainingImages())


class SceneClassifier(Classifier):
    """Classifies the centre pixel of a patch of a cube.

    Attributes:
        gauge: Gives a map its confidence and novelty. ``forward`` does not use it.
    """

    preprocessor: Preprocessor
    origin: TrainingScene

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.gauge = Gauge()

    @property
    def input_shape(self) -> InputShape:
        side = self.network.input_shape[1] + 2 * self.preprocessor.margin
        return self.preprocessor.bands, side, side

    @property
    def colours(self) -> dict[int, Colour]:
        """The colour of each class, in every map and picture."""
        given = {key: (red, green, blue) for key, red, green, blue in self.origin.colours}
        return palette({*self.class_ids, *self.class_names}, self.class_names, given)

    def adopt_legend(self, path: Path) -> None:
        """Take a legend's colours, and its names for classes that have none."""
        ids, made_up = {*self.class_ids, *self.class_names}, self.origin.ids_from_names
        self.class_names, colours = read_legend(path, ids, self.class_names, ids_from_names=made_up)
        self.origin.colours += [[key, *colour] for key, colour in colours.items()]

    @property
    def used_bands(self) -> NDArray[np.bool_]:
        """Which bands it reads."""
        return self.preprocessor.used.cpu().numpy()

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        output = super().forward(inputs, labels)
        if output.reconstruction is not None:
            # The decoder rebuilds the middle of a patch; the smoothing's margin repeats its edge.
            middle = self.preprocessor.spectra(output.reconstruction)
            output.reconstruction = F.pad(middle, [self.preprocessor.margin] * 4, "replicate")
        return output

    def draw_inputs(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(count)
        shape = (count, self.preprocessor.features, *self.input_shape[1:])
        return self.preprocessor.spectra(torch.randn(shape, generator=generator)).contiguous()


def attach_classifier(module: nn.Module, classifier: Classifier) -> None:
    """Let a module that the user holds know its classes, and what it has learned from."""
    known = find_classifier(module)
    if known is not None and type(known) is type(classifier):
        vars(known).update(vars(classifier))  # The user may hold this too.
    else:
        vars(module)["_capsule_zoo_classifier"] = classifier


def find_classifier(module: nn.Module) -> Classifier | None:
    """Return what ``attach_classifier`` left."""
    return vars(module).get("_capsule_zoo_classifier")


ClassifierT = TypeVar("ClassifierT", bound=Classifier)


@dataclass(frozen=True)
class Job(Generic[ClassifierT]):
    """A classifier at work: its processes, whom they report to, and the command's options."""

    classifier: ClassifierT
    world: World
    progress: Progress = silent
    refiner: Refiner | None = None
    allow_unfamiliar: bool = False
    assume_unseen: bool = False
    patchwise: bool = False
    raw_scores: bool = False
    map_unknown: bool = False
    same_ids: bool = False
