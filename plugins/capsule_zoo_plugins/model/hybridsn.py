import torch
from torch import Tensor, nn

from capsule_zoo import Frontend, InputShape, Parts, TooSmallError
from capsule_zoo_plugins.model.baseline_cnn import BaselineCNN

_BANDS_SPANNED = 13
_PIXELS_SPANNED = 9


class HybridSN(BaselineCNN):
    """Three 3D convolutions, one 2D convolution and three linear layers, with no capsules.

    The sizes, the input of 25x25 pixels by 30 whitened principal components, and the recipe are
    those of Roy et al. (2020), doi:10.1109/LGRS.2019.2918719. The weights of the last epoch are
    kept, where the authors keep those with the best training accuracy.

    Args:
        dropout: The share of each hidden linear layer that is dropped in training.
    """

    defaults = {"loss": "cross-entropy"}
    drops_from_every_layer = True
    default_input_shape = (30, 25, 25)
    default_num_classes = 16
    for_scenes = True
    preprocessing = {"window": 25, "reduction": "pca", "components": 30}

    def __init__(
        self, input_shape: InputShape, num_classes: int, parts: Parts, *, dropout: float = 0.4
    ) -> None:
        super().__init__(input_shape, num_classes, parts, hidden=(256, 128), dropout=dropout)
        # As in the authors' Keras code. torch's default would shrink the signal at every layer.
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def build_frontend(self, parts: Parts) -> tuple[Frontend, InputShape]:
        frontend = _Convolutions(self.input_shape)
        return frontend, frontend.output_shape

    @classmethod
    def recipe(cls, samples: int, classes: int) -> dict[str, dict[str, object]]:
        return {"train": {"epochs": 100, "batch_size": 256, "schedule": "constant"}}


class _Convolutions(Frontend):
    slidable = True

    def __init__(self, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        bands, height, width = input_shape
        if bands < _BANDS_SPANNED:
            raise ValueError(
                f"its convolutions span {_BANDS_SPANNED} bands, and the input has {bands}. Keep "
                "more components, or use 'hybrid-capsnet' or 'baseline-cnn'."
            )
        if min(height, width) < _PIXELS_SPANNED:
            raise TooSmallError(f"its convolutions span {_PIXELS_SPANNED}x{_PIXELS_SPANNED}")
        self.spectral = nn.Sequential()
        for before, after, depth in ((1, 8, 7), (8, 16, 5), (16, 32, 3)):
            self.spectral.extend([nn.Conv3d(before, after, (depth, 3, 3)), nn.ReLU(inplace=True)])
        self.spatial = nn.Conv2d(32 * (bands - _BANDS_SPANNED + 1), 64, 3)
        self.output_shape = (64, height - _PIXELS_SPANNED + 1, width - _PIXELS_SPANNED + 1)

    def forward(self, inputs: Tensor) -> Tensor:
        volumes = inputs[:, None].clone(memory_format=torch.channels_last_3d)
        return self.spatial(self.spectral(volumes).flatten(1, 2)).relu()
