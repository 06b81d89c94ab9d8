"""What a model is made of, found by running one batch through it."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules, Loss
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.models.model import Model


def summarise(model: Model) -> dict[str, Any]:
    """Return the model's layers in the order run, with their output shapes and parameters."""
    shapes: dict[str, list[int]] = {}

    def record(name: str, module: nn.Module, inputs: object, output: object) -> None:
        tensor = output.pose if isinstance(output, Capsules) else output
        if isinstance(tensor, Tensor):
            shapes.setdefault(name, list(tensor.shape[1:]))

    layers = dict(_list_layers(model))
    device = next(model.parameters()).device
    with ExitStack() as stack, torch.no_grad():
        stack.callback(model.train, model.training)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(record, name)))
        model.eval()(torch.rand(2, *model.input_shape, device=device))
    rows = [
        {
            "name": name,
            "type": type(layers[name]).__name__,
            "output_shape": shapes.get(name),
            "parameters": count_parameters(layers[name]),
            "backend": getattr(layers[name], "backend_used", None),
        }
        for name in dict.fromkeys([*shapes, *layers])
        if name in shapes or count_parameters(layers[name])
    ]
    return {
        "input_shape": list(model.input_shape),
        "num_classes": model.num_classes,
        "layers": rows,
        "parameters": count_parameters(model),
    }


def count_parameters(module: nn.Module) -> int:
    """Return the number of learned values."""
    return sum(parameter.numel() for parameter in module.parameters())


def list_routed_layers(module: nn.Module) -> list[RoutedLayer]:
    """Return the dense and convolutional capsule layers, at any depth."""
    return [layer for layer in module.modules() if isinstance(layer, RoutedLayer)]


def _list_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _list_layers(child, f"{prefix}{name}.")
        elif not isinstance(child, Loss) or count_parameters(child):
            yield prefix + name, child
