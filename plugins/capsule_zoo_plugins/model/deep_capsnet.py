from collections.abc import Mapping
from typing import Any

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules


class DeepCapsNet(CapsuleNetwork):
    """Cells of convolutional capsules with residual connections, above a few convolutions.

    Each cell halves the grid with one capsule convolution, and adds residual ones that keep it. It
    is in the manner of DeepCaps (Rajasegaran et al. 2019, arXiv:1904.09546) and of Gugglberger,
    Peer and Rodriguez-Sanchez (2021), arXiv:2104.07393, but its sizes and recipe are its own, and
    every layer routes.

    Args:
        primary_types: The kinds of primary capsule at each position.
        dim: The length of the primary and hidden capsules.
        cells: The kinds of capsule in each cell, one number per cell.
        residual_layers: How many layers of a cell follow its first.
        class_dim: The length of a class capsule.
    """

    defaults = {
        "frontend": "conv",
        "routing": "dynamic",
        "squash": "efficient",
        "decoder": "none",
        "loss": "margin",
    }
    presets = {
        "frontend": {
            "conv": {
                "channels": (32, 64, 64, 128, 128),
                "kernel_size": (3,),
                "stride": (1, 2, 1, 2, 1),
                "padding": (1,),
                "batch_norm": True,
            }
        },
    }
    preprocessing = {"window": 9}

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        primary_types: int = 8,
        dim: int = 8,
        cells: tuple[int, ...] = (8, 16),
        residual_layers: int = 1,
        class_dim: int = 16,
    ) -> None:
        if residual_layers < 0:
            raise ValueError(f"residual_layers must be at least 0, got {residual_layers}.")
        frontend, features = parts.build_frontend(input_shape)
        primary = PrimaryCapsules(
            features[0], primary_types, dim, kernel_size=1, stride=1, squash=parts.primary_squash
        )
        layers: list[dict[str, Any]] = []
        for types in cells:
            layer = {"kind": "conv", "types": types, "padding": 1}
            layers += [layer | {"stride": 2}, *[layer | {"residual": True}] * residual_layers]
        routed = self.stack(parts, primary, features, layers, (num_classes, class_dim))
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        return {
            "train": {
                "epochs": 10,
                "batch_size": 64 if samples > 10_000 else 32,
                "learning_rate": 3e-3,
                "weight_decay": 0.05,
            },
            "image_augment": {"shift": 1},
        }
