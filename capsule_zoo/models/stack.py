"""Several capsule layers in a row, from their description in a config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape
from capsule_zoo.layers.conv import ConvCapsules
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.primary import PrimaryCapsules
from capsule_zoo.layers.residual import ResidualCapsules, require_same_shape
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.models.parts import Parts
from capsule_zoo.registry.components import Component, Spec, resolve
from capsule_zoo.registry.options import settings_from

_WINDOW_OPTIONS = ("kernel_size", "stride", "padding", "dilation")


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """One entry of a model's ``layers``. None keeps the layer's default, or the model's choice."""

    kind: Literal["conv", "dense"]
    types: int
    dim: int | None = None
    kernel_size: int | tuple[int, int] | None = None
    stride: int | tuple[int, int] | None = None
    padding: int | tuple[int, int] | Literal["same", "valid"] | None = None
    dilation: int | tuple[int, int] | None = None
    routing: Any = None
    squash: Any = None
    residual: bool = False


def build_stack(
    parts: Parts,
    primary: PrimaryCapsules,
    features: InputShape,
    hidden: Sequence[Mapping[str, Any]],
    classes: tuple[int, int],
    *,
    matrix: bool = False,
) -> list[RoutedLayer | ResidualCapsules]:
    """Return the layers that follow the primary capsules, each sized from the one before.

    Args:
        features: The shape of the feature map that the primary capsules read.
        hidden: The layers before the class capsules, as a config file describes them.
        classes: The number of class capsules, and their length.
        matrix: Use matrix poses, and share the class layer's transforms across positions.
    """
    types, dim = primary.types, primary.dim
    grid: tuple[int, int] | None = primary.output_grid(*features[1:])
    layers: list[RoutedLayer | ResidualCapsules] = []
    for index, description in enumerate(hidden):
        where = f"model.layers[{index}]"
        if not {"kind", "types"} <= {str(key).lower() for key in description}:
            raise InputError(f"{where}: a layer needs its kind and types: {{kind: conv, types: 8}}")
        settings = settings_from(LayerSettings, where, description)
        try:
            layer = _build_layer(parts, settings, (types, dim), grid, matrix)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        before = types, *(grid or ()), dim
        types, dim = layer.shape.out_capsules, layer.shape.out_dim
        grid = layer.output_grid(*grid) if grid and isinstance(layer, ConvCapsules) else None
        if settings.residual:
            require_same_shape(before, (types, *(grid or ()), dim), f"{where}: ")
        layers.append(ResidualCapsules(layer) if settings.residual else layer)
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
    window = {name: getattr(settings, name) for name in _WINDOW_OPTIONS}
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
