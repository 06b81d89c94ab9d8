"""One optimisation step: the loss, the optimiser and its schedule."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, AdamW, Optimizer

from capsule_zoo._base.errors import InputError
from capsule_zoo.functional import reconstruction_error
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World

OwnOptimizer: TypeAlias = Optimizer | Callable[..., Optimizer]
"""An optimiser, or a function that makes one from a list of parameters."""

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def use_precision(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Return the autocast under which a training's forward pass runs."""
    half = _HALF_TYPES.get(precision)
    return torch.autocast(device.type, half) if half else nullcontext()


class _Objective(nn.Module):
    """The network with its loss, so that DistributedDataParallel sees a loss's parameters used."""

    def __init__(self, network: Model, settings: TrainSettings) -> None:
        super().__init__()
        self.network = network
        self.settings = settings
        self.run = torch.compile(network.forward) if settings.compile else network.__call__

    def forward(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        with use_precision(self.settings.precision, batch.inputs.device):
            output = self.run(batch.inputs, batch.labels)
        loss = self.network.loss(output, batch.labels, progress)
        if output.reconstruction is not None:
            target = batch.inputs if batch.targets is None else batch.targets
            error = reconstruction_error(output.reconstruction, target)
            loss = loss + self.settings.reconstruction_weight * error
        figures = dict(output.figures or {})
        if output.loss is not None:
            loss, figures["routing_loss"] = loss + output.loss.mean(), output.loss
        means = {name: values.detach().double().mean() for name, values in figures.items()}
        return loss, count_correct(output.scores.detach(), batch.labels), means


class Stepper:
    """Owns the optimiser. A step never waits for the device.

    Attributes:
        figures: The mean of each figure that the network gave in the latest step.
    """

    def __init__(
        self, network: Model, settings: TrainSettings, world: World, own: Optimizer | None = None
    ) -> None:
        self.settings = settings
        self.figures: dict[str, Tensor] = {}
        self.objective: nn.Module = _Objective(network, settings)
        if world.size > 1:
            self.objective = nn.parallel.DistributedDataParallel(
                self.objective, find_unused_parameters=True
            )
        is_fused = world.device.type != "meta"
        self.optimizer = own or AdamW(_group_parameters(network, settings), fused=is_fused)
        self._peaks = self.read_rates()
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=settings.precision == "fp16")

    def __call__(self, batch: Batch, progress: float, share: float = 1.0) -> Tensor:
        """Take a step, and return the batch's summed loss, correct answers and size.

        ``share`` is this batch's size over the mean of all processes', so that gradients
        averaged over uneven batches are still those of the whole batch.
        """
        if self.settings.schedule != "constant":  # Or else a callback is free to set the rates.
            factor = learning_rate(self.settings, progress) / self.settings.learning_rate
            self._write_rates([peak * factor for peak in self._peaks])
        self.objective.zero_grad()
        loss, correct, self.figures = self.objective(batch, progress)
        self.scaler.scale(loss * share).backward()
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        size = torch.full_like(correct, len(batch.labels))
        return torch.stack([loss.detach().double() * size, correct, size])

    def read_rates(self) -> list[float]:
        """Return the learning rate of each group of parameters."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _write_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the optimiser's tensors by name, and the facts that are no tensors."""
        moments = self.optimizer.state_dict()["state"]
        named = {f"{index}.{name}": v for index, own in moments.items() for name, v in own.items()}
        tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
        numbers = {key: value for key, value in named.items() if key not in tensors}
        rates = {"rates": self.read_rates(), "peaks": self._peaks}
        return tensors, {"numbers": numbers, "scaler": self.scaler.state_dict(), **rates}

    def restore(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        """Undo ``state``. Format 1 has only the scaler's facts."""
        self.scaler.load_state_dict(facts["scaler"])
        self._peaks = facts.get("peaks", self._peaks)
        self._write_rates(facts.get("rates", self._peaks))
        moments: dict[int, dict[str, Any]] = {}
        ordered = [p for group in self.optimizer.param_groups for p in group["params"]]
        for key, value in (tensors | facts.get("numbers", {})).items():
            index, _, name = key.partition(".")
            parameter = ordered[int(index)]
            # The fused optimiser walks memory, so moments must be laid out as their parameter.
            if name != "step" and getattr(value, "shape", None) == parameter.shape:
                value = torch.empty_like(parameter).copy_(value)
            moments.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def make_optimizer(network: Model, own: OwnOptimizer) -> Optimizer:
    """Return an optimiser for this network. One that is made here follows its rate factors."""
    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = own(learned) if callable(own) else own
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LBFGS):
        raise InputError(
            "optimizer is a torch optimiser that steps without a closure, or a function from "
            f"parameters to one, but gives {type(optimizer).__name__}."
        )
    held = {each for group in optimizer.param_groups for each in group["params"]}
    if held.isdisjoint(learned):
        raise InputError(
            "The optimizer holds none of this model's parameters. Pass its model as model=, or "
            "pass a function: optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)"
        )
    for name, factor in network.rate_factors.items() if callable(own) else ():
        parameter = network.get_parameter(name)
        if parameter in held:
            group = next(g for g in optimizer.param_groups if parameter in set(g["params"]))
            group["params"] = [other for other in group["params"] if other is not parameter]
            optimizer.add_param_group(group | {"params": [parameter], "lr": group["lr"] * factor})
    return optimizer


def _group_parameters(network: Model, settings: TrainSettings) -> list[dict[str, Any]]:
    """Group parameters by their share of the rate, which must not change how fast they decay."""
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {(1.0, True): [], (1.0, False): []}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            key = network.rate_factors.get(name, 1.0), parameter.ndim > 1
            groups.setdefault(key, []).append(parameter)
    rate, decay = settings.learning_rate, settings.weight_decay
    return [
        {"params": members, "lr": rate * factor, "weight_decay": decays * decay / factor}
        for (factor, decays), members in groups.items()
    ]


def learning_rate(settings: TrainSettings, progress: float) -> float:
    """Return a changing schedule's rate when ``progress`` of the training, from 0 to 1, is done."""
    if settings.schedule == "exponential":
        factor = settings.decay ** (progress * settings.epochs)
    elif progress < settings.warmup:
        factor = 0.04 + 0.96 * progress / settings.warmup
    else:
        factor = (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2
    return settings.learning_rate * factor


def top_classes(scores: Tensor, labels_shape: tuple[int, ...]) -> Tensor:
    """Return the best class of each sample, or its best few if labels name several objects."""
    if len(labels_shape) == 1:
        return scores.argmax(dim=1)
    return scores.topk(labels_shape[1], dim=1).indices.sort(dim=1).values


def count_correct(scores: Tensor, labels: Tensor) -> Tensor:
    """Count the samples whose best classes are exactly their labels."""
    best = top_classes(scores, labels.shape)
    hits = best == labels if labels.ndim == 1 else (best == labels.sort(dim=1).values).all(dim=1)
    return hits.sum().double()
