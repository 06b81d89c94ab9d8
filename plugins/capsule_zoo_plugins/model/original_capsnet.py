import math
from collections.abc import Mapping
from typing import Any

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules


class OriginalCapsNet(CapsuleNetwork):
    """The MNIST CapsNet: one convolution, primary capsules, routed class capsules and a decoder.

    Figures 1 and 2 of Sabour, Frosst and Hinton (2017), arXiv:1710.09829. The architecture, loss
    and 2-pixel shifts are the paper's; the learning rate follows one cycle, to suit short runs.

    Args:
        primary_types: The kinds of primary capsule at each position.
        primary_dim: Their length.
        primary_kernel: The size of their convolution.
        primary_stride: Its stride.
        layers: Capsule layers to put before the class capsules, each a mapping such as
            ``{kind: conv, types: 8, dim: 8, stride: 2}`` or ``{kind: dense, types: 32}``.
        class_dim: The length of a class capsule.
    """

    defaults = {"frontend": "conv", "routing": "dynamic", "decoder": "mlp", "loss": "margin"}
    preprocessing = {"window": 19}
    follows_frontend_groups = False

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_kernel: int = 9,
        primary_stride: int = 2,
        layers: tuple[Mapping[str, Any], ...] = (),
        class_dim: int = 16,
    ) -> None:
        frontend, features = parts.build_frontend(input_shape)
        groups = getattr(frontend, "groups", 1) if self.follows_frontend_groups else 1
        primary = PrimaryCapsules(
            features[0],
            primary_types,
            primary_dim,
            primary_kernel,
            primary_stride,
            squash=parts.primary_squash,
            groups=math.gcd(groups, primary_types),
        )
        routed = self.stack(parts, primary, features, layers, (num_classes, class_dim))
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        return {
            "train": {"epochs": 10, "batch_size": 128 if samples > 10_000 else 32},
            "image_augment": {"shift": 2},
        }
