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
