"""A 3D-CNN with capsules, for the pixels of a hyperspectral scene."""

from collections.abc import Mapping
from typing import Any

from capsule_zoo import InputShape, Parts
from capsule_zoo_plugins.model.original_capsnet import OriginalCapsNet


class HybridCapsNet(OriginalCapsNet):
    """3D convolutions, a 2D convolution, primary capsules and routed class capsules.

    It is in the style of HCapsNet (Khodadadzadeh et al. 2021, doi:10.1109/JSTARS.2021.3126427),
    but its sizes and recipe are its own. On a scene it reads a small window of components at
    several scales, from the pixel's own spectrum to its field's, and each scale has its own primary
    capsules. A teacher labels the scene's other pixels for it.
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
    follows_frontend_groups = True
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
        primary_kernel: int = 1,
        primary_stride: int = 1,
        **options: Any,
    ) -> None:
        options |= {"primary_kernel": primary_kernel, "primary_stride": primary_stride}
        super().__init__(input_shape, num_classes, parts, primary_types=primary_types, **options)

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
