"""The built-in decoders."""

import math
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from capsule_zoo import Decoder, InputShape


class MLPDecoder(Decoder):
    """Fully connected layers that rebuild the input from the masked class poses.

    Figure 2 of Sabour, Frosst and Hinton (2017), arXiv:1710.09829.

    Args:
        hidden: The widths of the hidden layers, each followed by a ReLU.
        output: "sigmoid" for images in [0, 1]; "linear", the default on scenes, for any range.
    """

    scene_options = {"output": "linear"}

    def __init__(
        self,
        num_classes: int,
        dim: int,
        output_shape: InputShape,
        *,
        hidden: tuple[int, ...] = (512, 1024),
        output: Literal["sigmoid", "linear"] = "sigmoid",
    ) -> None:
        super().__init__(num_classes, dim, output_shape)
        if any(width < 1 for width in hidden):
            raise ValueError(f"hidden widths must be positive, got {list(hidden)}.")
        widths = (num_classes * dim, *hidden)
        self.layers = nn.Sequential()
        for before, after in pairwise(widths):
            self.layers.extend([nn.Linear(before, after), nn.ReLU()])
        self.layers.append(nn.Linear(widths[-1], math.prod(output_shape)))
        if output == "sigmoid":
            self.layers.append(nn.Sigmoid())

    def forward(self, poses: Tensor) -> Tensor:
        return self.layers(poses.flatten(1)).unflatten(1, self.output_shape)


class DeconvDecoder(Decoder):
    """A coarse feature map from the masked class poses, enlarged by transposed convolutions.

    One linear layer makes the map, each 4x4 transposed convolution doubles its sides, and a 3x3
    convolution gives the output's channels. Any overshoot in size is cropped.

    Args:
        channels: The channels of the coarse map, then those after each doubling.
        output: "sigmoid" for images in [0, 1]; "linear", the default on scenes, for any range.
    """

    scene_options = {"output": "linear"}

    def __init__(
        self,
        num_classes: int,
        dim: int,
        output_shape: InputShape,
        *,
        channels: tuple[int, ...] = (32, 32, 16),
        output: Literal["sigmoid", "linear"] = "sigmoid",
    ) -> None:
        super().__init__(num_classes, dim, output_shape)
        if min(channels, default=0) < 1:
            raise ValueError(f"channels must be one or more positive sizes, got {list(channels)}.")
        growth = 2 ** (len(channels) - 1)
        coarse = (channels[0], *(math.ceil(side / growth) for side in output_shape[1:]))
        self.layers = nn.Sequential(
            nn.Linear(num_classes * dim, math.prod(coarse)), nn.ReLU(), nn.Unflatten(1, coarse)
        )
        for before, after in pairwise(channels):
            self.layers.extend([nn.ConvTranspose2d(before, after, 4, 2, 1), nn.ReLU()])
        self.layers.append(nn.Conv2d(channels[-1], output_shape[0], 3, padding=1))
        if output == "sigmoid":
            self.layers.append(nn.Sigmoid())

    def forward(self, poses: Tensor) -> Tensor:
        _, height, width = self.output_shape
        return self.layers(poses.flatten(1))[:, :, :height, :width]


class NoDecoder(Decoder):
    """No reconstruction: the classification loss alone trains the model."""

    def forward(self, poses: Tensor) -> None:
        return None
