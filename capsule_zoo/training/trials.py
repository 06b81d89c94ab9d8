"""Trying a network on a few samples, to refuse what would go wrong in its training."""

import copy

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.memory import TRAINING_BYTES, measure_sample_bytes, require_memory
from capsule_zoo.contracts import Capsules
from capsule_zoo.layers.agreement import require_agreement
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.models.model import Model
from capsule_zoo.models.summary import count_parameters
from capsule_zoo.training.batches import Batch


def try_network(network: Model, batch: Batch, *, batch_size: int) -> None:
    """Refuse misnamed rate factors, batches beyond memory, and a routing at odds with itself.

    ``batch`` holds a few training samples. The network and the random state stay as they were.
    """
    names = dict(network.named_parameters())
    for name in network.rate_factors:
        if name not in names:
            raise InputError(
                f"{type(network).__name__}.rate_factors names '{name}', which is none of its "
                f"parameters. {choices(name, names)}"
            )
    device = batch.inputs.device
    trial = copy.deepcopy(network).train()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        # Batch statistics need two samples, even where the data has one.
        pair = torch.arange(2, device=device) % len(batch.labels)
        inputs, labels = batch.inputs[pair], batch.labels[pair]
        per_sample = measure_sample_bytes(trial, inputs, labels)
        require_memory(
            TRAINING_BYTES * count_parameters(network) + batch_size * per_sample,
            f"Training on batches of {batch_size:,} samples",
            "Lower --batch-size, or use smaller inputs (for pictures: --set data.image_size=32).",
            device=device,
        )
        for layer, children in _record_children(trial, inputs, labels).items():
            require_agreement(layer, children)


@torch.no_grad()
def _record_children(
    network: Model, inputs: Tensor, labels: Tensor
) -> dict[RoutedLayer, Tensor | Capsules]:
    """Return what each capsule layer is given."""
    seen = {}

    def record(layer: nn.Module, arguments: tuple[Tensor | Capsules, ...]) -> None:
        if isinstance(layer, RoutedLayer) and arguments:
            seen[layer] = arguments[0]

    layers = [layer for layer in network.modules() if isinstance(layer, RoutedLayer)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    network(inputs, labels)
    for hook in hooks:
        hook.remove()
    return seen
