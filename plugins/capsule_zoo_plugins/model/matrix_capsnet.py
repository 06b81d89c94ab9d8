from collections.abc import Mapping
from typing import Any

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules
from capsule_zoo_plugins.routing.em import EMRouting

_POSE = 4 * 4


class MatrixCapsNet(CapsuleNetwork):
    """Capsules with 4x4 poses: two capsule convolutions, then classes with coordinate addition.

    Figure 1 of Hinton, Sabour and Frosst (2018), Matrix Capsules with EM Routing. The defaults are
    the paper's small model (A=64, B=8, C=D=16), with a short recipe of this project's own. A
    routing with a squash gets no coordinates: summed over all children, they would saturate it.

    Args:
        primary_types: The kinds of primary capsule at each position, B.
        layers: The capsule layers before the class capsules, each a mapping such as
            ``{kind: conv, types: 32, stride: 2}``.
    """

    defaults = {"frontend": "conv", "routing": "em", "decoder": "none", "loss": "spread"}
    presets = {
        "frontend": {"conv": {"channels": (64,), "kernel_size": (5,), "stride": (2,)}},
    }
    default_input_shape = (1, 32, 32)
    default_num_classes = 5
    preprocessing = {"window": 17}

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        primary_types: int = 8,
        layers: tuple[Mapping[str, Any], ...] = (
            {"kind": "conv", "types": 16, "stride": 2},
            {"kind": "conv", "types": 16},
        ),
    ) -> None:
        frontend, features = parts.build_frontend(input_shape)
        # A routing with a squash reads presence from lengths, and the others from activations.
        squash = parts.components.get("squash")
        primary = PrimaryCapsules(
            features[0],
            primary_types,
            _POSE,
            kernel_size=1,
            stride=1,
            squash=squash or "identity",
            activation="length" if squash else "sigmoid",
        )
        routed = self.stack(parts, primary, features, layers, (num_classes, _POSE), matrix=True)
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)

    def list_format_1_rate_factors(self) -> dict[str, float]:
        em = [n for n, layer in enumerate(self.layers) if isinstance(layer.routing, EMRouting)]
        factors = {f"layers.{n}.weight": 50.0 if n else 0.5 for n in em}
        if (last := len(self.layers) - 1) in em:
            factors[f"layers.{last}.routing.beta_a"] = 1e4
        return factors

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        batch_size = 32 if samples > 10_000 else 16
        return {
            "train": {"epochs": 8, "batch_size": batch_size, "learning_rate": 5e-3},
            "image_augment": {"shift": 2},
        }
