"""The contract of a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape, Loss, Output
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.kernels.trial import AGREEMENT, relative_error
from capsule_zoo.models.parts import Parts
from capsule_zoo.registry import default_name


class Model(nn.Module):
    """A classifier of ``(batch, channels, height, width)`` inputs, with its training recipe.

    Attributes:
        defaults: The component for each slot that the model has; ``loss`` is always one.
        presets: Options that suit this model, by kind and component name. They apply whether the
            component is the default or was swapped in.
        default_input_shape: What ``create_model`` builds for when it is not told.
        default_num_classes: Likewise.
        for_scenes: Whether it is meant for patches of a scene, not images.
        preprocessing: Its ``preprocess`` options when it trains on a scene, ``window`` included.
        pretrained_file: A run's ``model.safetensors`` that comes with it, for ``pretrained=True``.
        built_from: The config sections that it was assembled from.
        rate_factors: By parameter name, multiples of the learning rate for those that need one.
    """

    defaults: ClassVar[Mapping[str, str]] = {"loss": default_name("loss")}
    presets: ClassVar[Mapping[str, Mapping[str, Mapping[str, Any]]]] = {}
    default_input_shape: ClassVar[InputShape] = (1, 28, 28)
    default_num_classes: ClassVar[int] = 10
    for_scenes: ClassVar[bool] = False
    preprocessing: ClassVar[Mapping[str, Any]] = {}
    pretrained_file: ClassVar[Path | None] = None

    def __init__(self, input_shape: InputShape, num_classes: int, parts: Parts) -> None:
        super().__init__()
        self.built_from: dict[str, dict[str, Any]] = {}
        self.input_shape = input_shape
        self.num_classes = num_classes
        self.rate_factors: dict[str, float] = {}
        self.loss: Loss = parts["loss"].build()

    @classmethod
    def usual_data_kind(cls) -> str:
        """Return the kind of data that the model is built for when there is none at hand."""
        return "scene" if cls.for_scenes else "image"

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        """Return training defaults for a training set of this size.

        The keys are ``train``, ``image_augment`` and ``scene_augment``, each optional.
        """
        return {}

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        """Classify a batch. ``labels`` only choose what a decoder rebuilds in training."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs, labels).")

    def list_format_1_rate_factors(self) -> dict[str, float]:
        """Return the ``rate_factors`` of a checkpoint that is too old to hold its own."""
        return self.rate_factors

    def check_inputs(self, inputs: Tensor) -> None:
        """Refuse a batch whose samples are not shaped ``input_shape``."""
        require_input_shape(inputs, self.input_shape)

    @property
    def can_scan(self) -> bool:
        """Whether ``scan`` works."""
        return False

    def scan(self, features: Tensor) -> Tensor:
        """Score every window of a ``(1, channels, height, width)`` tile, in evaluation mode.

        Returns ``(rows, cols, classes)``: what ``forward`` gives for the window at each offset.
        """
        raise NotImplementedError(f"{type(self).__name__} classifies patch by patch only.")


@torch.no_grad()
@full_float32()
def scan_matches_forward(model: Model, device: torch.device) -> bool:
    """Try both on a random tile: a subclass inherits ``can_scan`` whatever its ``forward`` does."""
    channels, height, width = model.input_shape
    generator = torch.Generator().manual_seed(0)
    tile = torch.randn(1, channels, height + 1, width + 2, generator=generator).to(device)
    windows = [tile[..., r : r + height, c : c + width] for r in range(2) for c in range(3)]
    expected, found = model(torch.cat(windows)).scores.unflatten(0, (2, 3)), model.scan(tile)
    return found.shape == expected.shape and relative_error([found], [expected]) <= AGREEMENT


def require_input_shape(inputs: Tensor, shape: InputShape) -> None:
    """Refuse a batch of another shape: a strided convolution would crop it silently."""
    if inputs.ndim != 4 or inputs.shape[1:] != shape:
        wanted = "(batch, {}, {}, {})".format(*shape)
        raise InputError(f"This model takes inputs shaped {wanted}, but got {tuple(inputs.shape)}.")
