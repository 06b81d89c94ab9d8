"""Trying a network on a few samples, to refuse what would go wrong in its training."""

import copy
from contextlib import ExitStack

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.memory import TRAINING_BYTES, measure_sample_bytes, require_memory
from capsule_zoo.contracts import Capsules, Output
from capsule_zoo.layers.agreement import require_agreement
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.models.model import Model
from capsule_zoo.models.summary import count_parameters, list_routed_layers
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import use_precision
from capsule_zoo.training.world import World

_OWN_COLUMNS = "epoch loss train_accuracy validation_accuracy learning_rate seconds routing_loss"


def try_network(network: Model, samples: Samples, settings: TrainSettings, world: World) -> str:
    """Refuse misnamed rate factors, batches that cannot run, and a routing at odds with itself.

    Returns the backends that the capsule layers use, or "none" if there is no such layer.
    """
    order = samples.order()
    own_size = min(settings.batch_size, len(order)) // world.size
    if own_size < 1:
        raise InputError(
            f"{world.size} processes cannot share batches of {settings.batch_size} from "
            f"{len(samples)} samples. Raise --batch-size, or lower --devices."
        )
    names = dict(network.named_parameters())
    if not any(parameter.requires_grad for parameter in names.values()):
        raise InputError("None of the model's parameters requires a gradient. Unfreeze some.")
    for name in network.rate_factors:
        if name not in names:
            raise InputError(
                f"{type(network).__name__}.rate_factors names '{name}', which is none of its "
                f"parameters. {choices(name, names)}"
            )
    trial = copy.deepcopy(network).train()
    batch = samples.batch(order[: min(own_size, 2)], augment=True)
    layers = list_routed_layers(trial)
    arguments: dict[RoutedLayer, tuple[Tensor | Capsules, ...]] = {}
    routed: list[Capsules] = []
    try:
        with torch.no_grad(), ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(arguments.__setitem__))
                hooks.enter_context(layer.register_forward_hook(lambda *io: routed.append(io[-1])))
            with use_precision(settings.precision, world.device):
                output = trial(batch.inputs, batch.labels)
            trial.loss(output, batch.labels, 0.0)
    except ValueError as error:
        if own_size > 1 or isinstance(error, InputError):
            raise
        raise InputError(
            f"This model cannot train on one sample at a time ({error}). Raise --batch-size."
        ) from error
    _require_terms(routed, output)
    backends = "+".join(sorted({layer.backend_used for layer in layers})) or "none"
    per_sample = measure_sample_bytes(trial, batch.inputs, batch.labels)
    require_memory(
        TRAINING_BYTES * count_parameters(network) + own_size * per_sample,
        f"Training on batches of {own_size:,} samples",
        "Lower --batch-size, or use smaller inputs (for pictures: --set data.image_size=32).",
        device=world.device,
    )
    for layer, given in arguments.items():
        if given:
            require_agreement(layer, given[0])
    return backends


def _require_terms(routed: list[Capsules], output: Output) -> None:
    """Refuse a model that drops a routing's loss term, and figures that cannot be logged."""
    if output.loss is None and any(capsules.loss is not None for capsules in routed):
        raise InputError(
            "A routing gives a loss term, which the model leaves out of its output. Hand whole "
            "Capsules from layer to layer, and return Output(..., loss=capsules.loss)."
        )
    if taken := set(output.figures or ()) & set(_OWN_COLUMNS.split()):
        raise InputError(f"history.csv has its own column '{taken.pop()}'. Rename that figure.")
