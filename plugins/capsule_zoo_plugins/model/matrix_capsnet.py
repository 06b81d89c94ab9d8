from collections.abc import Mapping
from typing import Any

import torch

from capsule_zoo import CapsuleNetwork, InputShape, Parts, PrimaryCapsules
from capsule_zoo_plugins.routing.em import EMRouting

_POSE = 4 * 4
# Spreads the primary activations over (0, 1), so that they gate from the first step.
_PRIMARY_SCALE = 6.0
# EM routing learns quickly while votes lie within the variance floor: couplings are then soft, and
# a parent's activation rises with the data that it wins. From wider votes it barely learns.
_VARIANCE_FLOOR, _WEIGHT_SCALE = 0.05, 0.08
# A routed pose is a mean of many votes, so its transforms start a hundred times larger than those
# of the primary poses, and need a rate to match.
_FIRST_RATE, _LATER_RATE = 0.5, 50.0
# Starts the classes near an activation of one half. The inverse temperature is about a thousandth.
_CLASS_THRESHOLD, _THRESHOLD_RATE = -1500.0, 1e4


class MatrixCapsNet(CapsuleNetwork):
    """Capsules with 4x4 poses: two capsule convolutions, then classes with coordinate addition.

    Figure 1 of Hinton, Sabour and Frosst (2018), Matrix Capsules with EM Routing. The defaults are
    the paper's small model (A=64, B=8, C=D=16), with a short recipe and initial values of this
    project's own. A routing with a squash gets no coordinates: summed over all children, they
    would saturate it.

    Args:
        primary_types: The kinds of primary capsule at each position, B.
        layers: The capsule layers before the class capsules, each a mapping such as
            ``{kind: conv, types: 32, stride: 2}``.
    """

    defaults = {"frontend": "conv", "routing": "em", "decoder": "none", "loss": "spread"}
    presets = {
        "frontend": {"conv": {"channels": (64,), "kernel_size": (5,), "stride": (2,)}},
        "routing": {"em": {"variance_floor": _VARIANCE_FLOOR}},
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
        em = {n: layer for n, layer in enumerate(routed) if isinstance(layer.routing, EMRouting)}
        with torch.no_grad():
            primary.conv.weight.mul_(_PRIMARY_SCALE)
            for layer in em.values():
                layer.weight.mul_(_WEIGHT_SCALE)
        super().__init__(input_shape, num_classes, parts, frontend, primary, routed)
        for n in em:
            self.rate_factors[f"layers.{n}.weight"] = _LATER_RATE if n else _FIRST_RATE
        if isinstance(last := routed[-1].routing, EMRouting):
            torch.nn.init.constant_(last.beta_a, _CLASS_THRESHOLD)
            self.rate_factors[f"layers.{len(routed) - 1}.routing.beta_a"] = _THRESHOLD_RATE

    @classmethod
    def recipe(cls, samples: int, classes: int) -> Mapping[str, Mapping[str, Any]]:
        epochs = 1 if samples > 10_000 else 4
        return {"train": {"epochs": epochs, "batch_size": 16, "learning_rate": 3e-3}}
