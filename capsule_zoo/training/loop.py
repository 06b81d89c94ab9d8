"""The training loop. All that it knows between two steps is in its ``State``."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capsule_zoo._base.errors import RunError, notice
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.kernels.arithmetic import full_float32, repeatable
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.interrupts import Interrupted, defer_signals
from capsule_zoo.training.scoring import measure_accuracy
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World, reseed

# Reading the loss waits for the device, so it is done only this often.
_STEPS_PER_LOOK = 25

Callback = Callable[[dict[str, float], Model], object]
"""Takes an epoch's row of the history, to which it may add, and the network in evaluation mode.

It ends the training by raising ``StopIteration``.
"""


@dataclass
class State:
    """Where a training stands: tensors for a checkpoint's body, and facts for its header."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """A row for each epoch, and in words which weights the network ends with."""

    history: list[dict[str, float]]
    weights: str


class Trainer:
    """Trains a network in place, and calls ``save`` after each epoch and on a signal."""

    def __init__(
        self,
        network: Model,
        settings: TrainSettings,
        world: World,
        progress: Progress = silent,
        save: Callable[[State], None] = lambda state: None,
        optimizer: torch.optim.Optimizer | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.network, self.settings, self.world = network, settings, world
        self._save, self._progress, self._callbacks = save, progress, callbacks
        self._stepper = Stepper(network, settings, world, optimizer)
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0
        self._position = 0  # Steps taken in the epoch that is under way.
        self._totals = torch.zeros(3, dtype=torch.float64, device=world.device)
        self._figures: dict[str, Tensor] = {}  # Each one's sum and count in this epoch.
        self._is_stopped = False
        self._best: dict[str, Tensor] = {}
        self._mean: dict[str, Tensor] = {}
        self._averaged = 0

    def fit(
        self, samples: Samples, validation: Samples | None = None, state: State | None = None
    ) -> Outcome:
        """Train to the end, from ``state`` if given, and leave the network in evaluation mode."""
        if state is not None:
            self._restore(state)
        with full_float32(), repeatable(self.world.device), defer_signals() as read_signal:
            while len(self.history) < self.settings.epochs and not self._should_stop():
                self._run_epoch(samples, read_signal)
                self._finish_epoch(validation)
                self._stop_on(read_signal())
        weights = self._keep_final_weights(validation)
        self.network.eval()
        return Outcome(self.history, weights)

    def _gather_state(self) -> State:
        moments, stepping = self._stepper.state()
        tensors = (
            add_prefix("network", self.network.state_dict())
            | add_prefix("optimizer", moments)
            | add_prefix("figures", self._total_figures())
            | add_prefix("best", self._best)
            | add_prefix("mean", self._mean)
            | {"totals": self.world.total(self._totals)}
        )
        facts = {
            "history": self.history,
            "position": self._position,
            "averaged": self._averaged,
            "seconds": self.seconds,
            "stopped": self._is_stopped,
        }
        return State(tensors, facts | stepping)

    def _restore(self, state: State) -> None:
        tensors = {name: tensor.to(self.world.device) for name, tensor in state.tensors.items()}
        self.network.load_state_dict(take_prefixed("network", tensors))
        self._stepper.restore(take_prefixed("optimizer", tensors), state.facts)
        figures = take_prefixed("figures", tensors)
        self._figures = {name: sums * self.world.is_main for name, sums in figures.items()}
        self._is_stopped = state.facts.get("stopped", False)
        self._best, self._mean = take_prefixed("best", tensors), take_prefixed("mean", tensors)
        self._totals = tensors["totals"] * self.world.is_main
        self.history, self.seconds = state.facts["history"], state.facts["seconds"]
        self._position, self._averaged = state.facts["position"], state.facts["averaged"]

    def _run_epoch(self, samples: Samples, read_signal: Callable[[], int]) -> None:
        """Take the rest of this epoch's steps."""
        settings, world, epoch = self.settings, self.world, len(self.history)
        reseed(world.device, settings.seed, "order", epoch)
        batches = split_batches(samples.order(), settings.batch_size, world.size)
        steps, note = settings.epochs * len(batches), f"epoch {epoch + 1}/{settings.epochs}"
        self.network.train()
        for indices in batches[self._position :]:
            started, step = time.perf_counter(), epoch * len(batches) + self._position
            reseed(world.device, settings.seed, "step", step, world.rank)
            own = indices[world.rank :: world.size]
            batch = samples.batch(own, augment=True)
            self._totals += self._stepper(batch, step / steps, len(own) * world.size / len(indices))
            for name, mean in self._stepper.figures.items():
                sums = torch.stack([mean, torch.ones_like(mean)]) * len(own)
                self._figures[name] = self._figures.get(name, 0) + sums
            if step >= steps * (1 - settings.average):
                self._add_to_mean()
            if self._position % _STEPS_PER_LOOK == 0:
                note = f"epoch {epoch + 1}/{settings.epochs}, loss {self._read_totals()[0]:.4f}"
            self._position += 1
            self.seconds += time.perf_counter() - started
            self._progress("Training", step + 1, steps, note)
            self._stop_on(read_signal())

    def _finish_epoch(self, validation: Samples | None) -> None:
        loss, accuracy = self._read_totals()
        row = {"epoch": len(self.history) + 1, "loss": loss, "train_accuracy": accuracy}
        self.world.copy_from_main(self.network)
        if validation is not None:
            row["validation_accuracy"] = measure_accuracy(self.network, validation, self.world)
        row |= {"learning_rate": self._stepper.read_rates()[0], "seconds": round(self.seconds, 3)}
        row |= {name: float(sums[0] / sums[1]) for name, sums in self._total_figures().items()}
        self.history.append(row | self._call_back(dict(row)))
        if validation is not None and self._find_best_row() is self.history[-1]:
            self._best = {name: t.clone() for name, t in self.network.state_dict().items()}
        self._position, self._figures = 0, {}
        self._totals = torch.zeros_like(self._totals)
        self._save_state()

    def _total_figures(self) -> dict[str, Tensor]:
        return {name: self.world.total(self._figures[name]) for name in sorted(self._figures)}

    def _call_back(self, row: dict[str, float]) -> dict[str, float]:
        """Return what the callbacks add to the row."""
        known = set(row)
        for callback in self._callbacks:
            try:
                callback(row, self.network.eval())
            except StopIteration:
                notice(f"A callback ended the training after epoch {len(self.history) + 1}.")
                self._is_stopped = True
        self._is_stopped = bool(self.world.largest(int(self._is_stopped)))
        return {name: float(value) for name, value in row.items() if name not in known}

    def _stop_on(self, signal: int) -> None:
        if signal := self.world.largest(signal):
            self._save_state()
            raise Interrupted(signal, f"Interrupted after {len(self.history)} whole epoch(s).")

    def _save_state(self) -> None:
        finite = [torch.isfinite(parameter).all() for parameter in self.network.parameters()]
        if not torch.stack(finite).all():
            raise self._explain_divergence("weights")
        state = self._gather_state()
        if self.world.is_main:
            self._save(state)

    def _read_totals(self) -> tuple[float, float]:
        """Return the mean loss and accuracy of the epoch so far."""
        loss, correct, count = self.world.total(self._totals).tolist()
        if not math.isfinite(loss):
            raise self._explain_divergence("loss")
        return loss / count, correct / count

    def _explain_divergence(self, what: str) -> RunError:
        return RunError(
            f"The {what} became NaN or infinite in epoch {len(self.history) + 1}. Try a lower "
            f"rate (--set train.learning_rate={self.settings.learning_rate / 10:.2g}) or "
            "--set train.clip=1; with a plugin of your own, run capsule-zoo check on it."
        )

    def _find_best_row(self) -> dict[str, float]:
        """Of equally good epochs, the last has trained longest."""
        return max(reversed(self.history), key=lambda row: row["validation_accuracy"])

    def _should_stop(self) -> bool:
        if self._is_stopped or not self.settings.patience or not self.history:
            return self._is_stopped
        first_best = max(self.history, key=lambda row: row["validation_accuracy"])
        return len(self.history) - first_best["epoch"] >= self.settings.patience

    def _add_to_mean(self) -> None:
        self._averaged += 1
        for name, tensor in self.network.state_dict().items():
            if name in self._mean and tensor.is_floating_point():
                self._mean[name].lerp_(tensor, 1 / self._averaged)
            else:
                self._mean[name] = tensor.clone()

    def _keep_final_weights(self, validation: Samples | None) -> str:
        kept = "last epoch"
        if self._mean:
            self.network.load_state_dict(self._mean)
            self.world.copy_from_main(self.network)
            kept = f"mean of the last {self._averaged} steps"
        if validation is not None:
            best = self._find_best_row()
            reached = measure_accuracy(self.network, validation, self.world) if self._mean else -1
            if reached < best["validation_accuracy"]:
                self.network.load_state_dict(self._best)
                kept = f"epoch {best['epoch']}, the best on the validation set"
        return kept


def split_batches(order: Tensor, batch_size: int, processes: int) -> list[Tensor]:
    """Cut an epoch into batches, joining a last one too small for batch norm to the one before."""
    batches = list(order.split(batch_size))
    if len(batches) > 1 and len(batches[-1]) < min(2 * processes, batch_size):
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put ``prefix.`` before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def take_prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo ``add_prefix``, leaving out all other tensors."""
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
