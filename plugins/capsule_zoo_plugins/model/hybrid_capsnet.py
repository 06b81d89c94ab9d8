"""A 3D-CNN with capsules, for the pixels of a hyperspectral scene."""

import math
from collections.abc import Mapping
from typing import Any

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules


class HybridCapsNet(CapsuleNetwork):
    """3D convolutions, a 2D convolution, primary capsules and routed class capsules.

    It is in the style of HCapsNet (Khodadadzadeh et al. 2021, doi:10.1109/JSTARS.2021.3126427),
    but its sizes and recipe are its own. On a scene it reads a small window of components at
    several scales, from the pixel's own spectrum to its field's, and each scale has its own primary
    capsules. A teacher labels the scene's other pixels for it.

    Args:
        primary_types: The kinds of primary capsule at each position.
        primary_dim: Their length.
        primary_kernel: The size of their convolution.
        primary_stride: Its stride.
        layers: Capsule layers to put before the class capsules, as for ``original-capsnet``.
        class_dim: The length of a class capsule.
    """

    defaults = {"frontend": "conv3d", "routing": "dynamic", "decoder": "none", "loss": "margin"}
    presets = {
        "frontend": {
            "conv3d": {"channels": 192, "kernel_size": 1},
            "conv": {"channels": (128,), "kernel_size": (3,), "batch_norm": True},
        },
        # With about one child per class, each Gaussian would collapse onto a single vote.
        "routing": {"em": {"variance_floor": 0.5}},
    }
    default_input_shape = (168, 3, 3)
    default_num_classes = 16
    for_scenes = True
    preprocessing = {
        "window": 3,
        "reduction": "mnf+pca",
        "components": 48,
        "smoothing": (1, 2, 4, 2, 1),
        "scales": (0, 2),
        "texture": 8,
    }

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        primary_types: int = 12,
        primary_dim: int = 8,
        primary_kernel: int = 1,
        primary_stride: int = 1,
        layers: tuple[Mapping[str, Any], ...] = (),
        class_dim: int = 16,
    ) -> None:
        frontend, features = parts.build_frontend(input_shape)
        groups = math.gcd(getattr(frontend, "groups", 1), primary_types)
        primary = PrimaryCapsules(
            features[0],
            primary_types,
            primary_dim,
            primary_kernel,
            primary_stride,
            squash=parts.primary_squash,
            groups=groups,
        )
        routed = self.stack(parts, primary, features, layers, (num_classes, class_dim))
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        return {
            "train": {"epochs": 12, "batch_size": 128, "learning_rate": 1e-2, "weight_decay": 0.05},
            "scene_augment": {
                "flips": True,
                "noise": 0.1,
                "balance": 0.5,
                "unlabelled": 0.7,
                "min_epoch": max(4096, 512 * classes, 2 * samples),
                "max_epoch": 25_600,
            },
        }
