import math
from pathlib import Path

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules


class EfficientCapsNet(CapsuleNetwork):
    """Four small convolutions, 16 primary capsules and self-attention: 162 thousand weights.

    One depthwise convolution over the whole feature map gives the primary capsules. The
    architecture and loss are those of Mazzia, Salvetti and Chiaberge (2021), arXiv:2101.12491.
    Their recipe runs for 150 epochs; this one is a single short cycle with milder distortions.

    Args:
        primary_types: The number of primary capsules.
        primary_dim: Their length.
        class_dim: The length of a class capsule.
    """

    defaults = {
        "frontend": "conv",
        "routing": "self-attention",
        "squash": "efficient",
        "decoder": "mlp",
        "loss": "margin",
    }
    presets = {
        "frontend": {
            "conv": {
                "channels": (32, 64, 64, 128),
                "kernel_size": (5, 3, 3, 3),
                "stride": (1, 1, 1, 2),
                "batch_norm": True,
            }
        },
        # With so few children per parent, each Gaussian would shrink onto a single vote.
        "routing": {"em": {"variance_floor": 0.5}},
    }
    preprocessing = {"window": 13}
    pretrained_file = Path(__file__).with_name("efficient_capsnet_mnist.safetensors")

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        primary_types: int = 16,
        primary_dim: int = 8,
        class_dim: int = 16,
    ) -> None:
        frontend, features = parts.build_frontend(input_shape)
        channels, height, width = features
        primary = PrimaryCapsules(
            channels,
            primary_types,
            primary_dim,
            (height, width),
            stride=1,
            squash=parts.primary_squash,
            # Depthwise with the paper's sizes, and as near to it as any others allow.
            groups=math.gcd(channels, primary_types * primary_dim),
        )
        routed = self.stack(parts, primary, features, (), (num_classes, class_dim))
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> dict[str, dict[str, object]]:
        return {
            "train": {
                "epochs": 5 if samples > 10_000 else 20,
                "batch_size": 32,
                "learning_rate": 2e-3,
                "weight_decay": 0.05,
            },
            "image_augment": {"shift": 2, "rotation": 12, "scale": 0.1},
        }
