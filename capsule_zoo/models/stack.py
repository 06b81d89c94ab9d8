"""Several capsule layers in a row, from their description in a config."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape, Squash
from capsule_zoo.layers.conv import ConvCapsules
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.primary import PrimaryCapsules
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.models.parts import Parts
from capsule_zoo.registry.components import Component, Spec, resolve
from capsule_zoo.registry.options import settings_from

# Above a length of one half, the usual squash damps changes of scale and does not square them.
_HIDDEN_LENGTH = 0.65
_CLASS_LENGTH = 0.2
_RESCALINGS = 8


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """One entry of a model's ``layers``. None keeps the layer's default, or the model's choice."""

    kind: Literal["conv", "dense"]
    types: int
    dim: int | None = None
    kernel_size: int | None = None
    stride: int | None = None
    padding: int | None = None
    routing: Any = None
    squash: Any = None


def build_stack(
    parts: Parts,
    primary: PrimaryCapsules,
    features: InputShape,
    hidden: Sequence[Mapping[str, Any]],
    classes: tuple[int, int],
    *,
    matrix: bool = False,
) -> list[RoutedLayer]:
    """Return the layers that follow the primary capsules, each sized from the one before.

    Args:
        features: The shape of the feature map that the primary capsules read.
        hidden: The layers before the class capsules, as a config file describes them.
        classes: The number of class capsules, and their length.
        matrix: Use matrix poses, and share the class layer's transforms across positions.
    """
    types, dim = primary.types, primary.dim
    grid: tuple[int, int] | None = primary.output_grid(*features[1:])
    layers: list[RoutedLayer] = []
    for index, description in enumerate(hidden):
        where = f"model.layers[{index}]"
        if not {"kind", "types"} <= {str(key).lower() for key in description}:
            raise InputError(f"{where}: a layer needs its kind and types: {{kind: conv, types: 8}}")
        settings = settings_from(LayerSettings, where, description)
        try:
            layer = _build_layer(parts, settings, (types, dim), grid, matrix)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        layers.append(layer)
        types, dim = layer.shape.out_capsules, layer.shape.out_dim
        grid = layer.output_grid(*grid) if grid and isinstance(layer, ConvCapsules) else None
    options = parts.layer_options
    if matrix and grid:
        # A routing with a squash sums its votes, so their coordinates alone would saturate it.
        options |= {"grid": grid, "coordinates": "squash" not in parts.components}
    children = types * math.prod(grid or ())
    return [*layers, DenseCapsules(children, dim, *classes, **options, matrix=matrix)]


def _build_layer(
    parts: Parts,
    settings: LayerSettings,
    children: tuple[int, int],
    grid: tuple[int, int] | None,
    matrix: bool,
) -> RoutedLayer:
    options: dict[str, Any] = parts.layer_options | {"matrix": matrix}
    routing = options["routing"] = _replace_part(parts["routing"], settings.routing)
    if routing.cls.default_squash != parts["routing"].cls.default_squash or not options["squash"]:
        options["squash"] = settings.squash
    else:
        options["squash"] = _replace_part(options["squash"], settings.squash)
    types, dim = children
    out_dim = dim if settings.dim is None else settings.dim
    window = {name: getattr(settings, name) for name in ("kernel_size", "stride", "padding")}
    window = {name: value for name, value in window.items() if value is not None}
    if settings.kind == "dense":
        if window:
            raise InputError(f"a dense layer has no {' or '.join(window)}. Remove that.")
        return DenseCapsules(types * math.prod(grid or ()), dim, settings.types, out_dim, **options)
    if grid is None:
        raise InputError("a convolution needs a grid, which a dense layer has lost. Swap the two.")
    return ConvCapsules(types, dim, settings.types, out_dim, **window, **options)


def _replace_part(usual: Component, spec: Spec | None) -> Component:
    """Resolve a layer's own choice. The model's component keeps the model's other options."""
    return resolve(usual.entry.kind, spec, default=usual, presets={usual.name: usual.options})


@torch.no_grad()
def calibrate_weights(
    input_shape: InputShape,
    frontend: nn.Module,
    primary: PrimaryCapsules,
    layers: Sequence[RoutedLayer],
) -> None:
    """Scale fresh weights, layer by layer, so that a random input gives capsules of a useful size.

    A squash shrinks short capsules, the usual one quadratically, and a mean of unrelated votes
    is far shorter than one of them. So a few layers that each start well on their own leave
    neither signal nor gradient.
    """
    if layers[0].weight.is_meta:
        return
    features = copy.deepcopy(frontend)(torch.rand(2, *input_shape))
    for _ in range(_RESCALINGS):
        factor = _step_towards(primary.squash, primary(features).pose, _HIDDEN_LENGTH)
        primary.conv.weight.mul_(factor)
    children = primary(features)
    for layer in layers:
        wanted = _CLASS_LENGTH if layer is layers[-1] else _HIDDEN_LENGTH
        # A copy, so that a routing's batch statistics do not move.
        trial = copy.deepcopy(layer)
        squash = trial.routing.squash
        if isinstance(squash, Squash):
            for _ in range(_RESCALINGS):
                trial.weight.mul_(_step_towards(squash, trial(children).pose, wanted))
        else:
            # The votes get the size that the routing's own start gives to children of length 1.
            trial.weight.div_(children.pose.square().sum(dim=-1).mean().sqrt().clamp(min=1e-4))
        layer.weight.copy_(trial.weight)
        children = trial(children)


def _step_towards(squash: nn.Module, poses: Tensor, wanted: float) -> Tensor | float:
    """Return a step towards the wanted length, for a squash whose lengths say something."""
    return (wanted / poses.norm(dim=-1).mean()).sqrt().clamp(0.1, 10) if squash.bounded else 1.0
