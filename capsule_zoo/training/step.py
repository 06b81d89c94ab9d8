"""One optimisation step: the loss, the optimiser and its schedule."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.functional import reconstruction_error
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World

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

    def forward(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        with use_precision(self.settings.precision, batch.inputs.device):
            output = self.run(batch.inputs, batch.labels)
        loss = self.network.loss(output, batch.labels, progress)
        if output.reconstruction is not None:
            target = batch.inputs if batch.targets is None else batch.targets
            error = reconstruction_error(output.reconstruction, target)
            loss = loss + self.settings.reconstruction_weight * error
        return loss, count_correct(output.scores.detach(), batch.labels)


class Stepper:
    """Owns the optimiser. A step never waits for the device."""

    def __init__(self, network: Model, settings: TrainSettings, world: World) -> None:
        self.settings = settings
        self.objective: nn.Module = _Objective(network, settings)
        if world.size > 1:
            self.objective = nn.parallel.DistributedDataParallel(
                self.objective, find_unused_parameters=True
            )
        self.optimizer = torch.optim.AdamW(
            _group_parameters(network, settings.weight_decay), fused=world.device.type != "meta"
        )
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=settings.precision == "fp16")

    def __call__(self, batch: Batch, progress: float, share: float = 1.0) -> Tensor:
        """Take a step, and return the batch's summed loss, correct answers and size.

        ``share`` is this batch's size over the mean of all processes', so that gradients
        averaged over uneven batches are still those of the whole batch.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.settings, progress) * group["factor"]
        self.optimizer.zero_grad()
        loss, correct = self.objective(batch, progress)
        self.scaler.scale(loss * share).backward()
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        size = torch.full_like(correct, len(batch.labels))
        return torch.stack([loss.detach().double() * size, correct, size])

    def state(self) -> dict[str, Tensor]:
        """Return the optimiser's tensors by name."""
        moments = self.optimizer.state_dict()["state"]
        return {f"{index}.{name}": t for index, own in moments.items() for name, t in own.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Undo ``state``."""
        moments: dict[int, dict[str, Tensor]] = {}
        ordered = [p for group in self.optimizer.param_groups for p in group["params"]]
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            parameter = ordered[int(index)]
            # The fused optimiser walks memory, so moments must be laid out as their parameter.
            laid_out = torch.empty_like(parameter).copy_(tensor) if name != "step" else tensor
            moments.setdefault(int(index), {})[name] = laid_out
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def _group_parameters(network: Model, weight_decay: float) -> list[dict[str, Any]]:
    """Group parameters by their share of the rate, which must not change how fast they decay."""
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {(1.0, True): [], (1.0, False): []}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            key = network.rate_factors.get(name, 1.0), parameter.ndim > 1
            groups.setdefault(key, []).append(parameter)
    return [
        {"params": members, "factor": factor, "weight_decay": decays * weight_decay / factor}
        for (factor, decays), members in groups.items()
    ]


def learning_rate(settings: TrainSettings, progress: float) -> float:
    """Return the rate when ``progress`` of the training, from 0 to 1, is done."""
    if settings.schedule == "constant":
        factor = 1.0
    elif settings.schedule == "exponential":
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
