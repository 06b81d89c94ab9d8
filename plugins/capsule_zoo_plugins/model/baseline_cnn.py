import math
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Frontend, InputShape, Model, Output, Parts


class BaselineCNN(Model):
    """Any front end followed by linear layers: the control that has no capsules.

    The defaults are the baseline of Sabour, Frosst and Hinton (2017), arXiv:1710.09829. The
    convolutions are padded, as only that gives the paper's 35.4 million weights. The paper's
    activation and dropout rate are unverified.

    Args:
        hidden: The widths of the hidden linear layers. An empty list leaves a linear head.
        dropout: The share of the last hidden layer that is dropped in training.
    """

    defaults = {"frontend": "conv", "loss": "cross-entropy"}
    presets = {
        "frontend": {"conv": {"channels": (256, 256, 128), "kernel_size": (5,), "padding": (2,)}}
    }
    preprocessing = {"window": 5}
    drops_from_every_layer = False

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        hidden: tuple[int, ...] = (328, 192),
        dropout: float = 0.5,
    ) -> None:
        super().__init__(input_shape, num_classes, parts)
        if any(width < 1 for width in hidden):
            raise ValueError(f"hidden widths must be positive, got {list(hidden)}.")
        if not 0 <= dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1.")
        self.frontend, self.features = self.build_frontend(parts)
        first, *others = pairwise((math.prod(self.features), *hidden, num_classes))
        self.dense = nn.Linear(*first)
        self.head = nn.Sequential()
        for layer, widths in enumerate(others, 1):
            share = dropout if self.drops_from_every_layer or layer == len(hidden) else 0.0
            self.head.extend([nn.ReLU(), nn.Dropout(share), nn.Linear(*widths)])

    def build_frontend(self, parts: Parts) -> tuple[Frontend, InputShape]:
        """Return the convolutions, and the shape of their feature map."""
        return parts.build_frontend(self.input_shape)

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        self.check_inputs(inputs)
        logits = self.head(self.dense(self.frontend(inputs).flatten(1)))
        return Output(self._scores(logits), logits=logits)

    @property
    def can_scan(self) -> bool:
        return self.frontend.slidable

    def scan(self, features: Tensor) -> Tensor:
        kernel = self.dense.weight.unflatten(1, self.features)
        first = F.conv2d(self.frontend(features), kernel, self.dense.bias)
        return self._scores(self.head(first[0].permute(1, 2, 0)))

    def _scores(self, logits: Tensor) -> Tensor:
        # A loss on independent presences needs scores that can be high for two classes at once.
        return logits.sigmoid() if self.loss.needs_lengths else logits.softmax(dim=-1)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> dict[str, dict[str, object]]:
        return {
            "train": {"epochs": 10, "batch_size": 128 if samples > 10_000 else 32},
            "image_augment": {"shift": 2},
            # A few labels would give too few steps even to fit them, and so a weak control.
            "scene_augment": {"min_epoch": 1024},
        }
