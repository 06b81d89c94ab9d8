"""Whether a trained routing does anything: its couplings, dead capsules and changed predictions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules
from capsule_zoo.layers.routed import Recording, RoutedLayer, as_capsules
from capsule_zoo.models.model import Model
from capsule_zoo.runs.job import Job
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.training.world import World

MOST_SAMPLES = 512
DEAD_BELOW = 0.01
_BATCH = 32

Diagnostics = dict[str, float | None]


def diagnose_run(run: Path, device: torch.device) -> Diagnostics:
    """Diagnose a saved run on a sample of its test set; nothing if it has no capsule layer."""
    classifier = load(run)
    if not _routed_layers(classifier):
        return {}
    task = find_task_class(classifier).reopen(classifier, {}).restore_split(run, classifier)
    samples = task.sample_test_side(Job(classifier.to(device), World(device)), MOST_SAMPLES)
    batches = torch.arange(len(samples), device=device).split(_BATCH)
    return diagnose(classifier.network, (samples.batch(b, augment=False).inputs for b in batches))


@torch.no_grad()
def diagnose(network: Model, batches: Iterable[Tensor]) -> Diagnostics:
    """Measure a network in evaluation mode. A figure that its routing does not have is None.

    The couplings are those of the last capsule layer, and the capsules that may be dead are the
    children of every layer.
    """
    layers = _routed_layers(network)
    iterative = [layer.routing for layer in layers if hasattr(layer.routing, "iterations")]
    couplings, peaks = _Couplings(), dict.fromkeys(layers, torch.tensor(0.0))
    flips = samples = 0

    def note_peak(layer: RoutedLayer, arguments: tuple[Tensor | Capsules, ...]) -> None:
        activation = as_capsules(arguments[0]).activation.amax(dim=0).cpu()
        peaks[layer] = torch.maximum(peaks[layer], activation)

    for inputs in batches:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(note_peak))
            recording = stack.enter_context(layers[-1].recording())
            predicted = network(inputs).scores.argmax(dim=1)
        couplings.add(recording, len(inputs))
        samples += len(inputs)
        if iterative:
            with _first_pass_only(iterative):
                flips += int((network(inputs).scores.argmax(dim=1) != predicted).sum())
    peak = torch.cat([values.flatten() for values in peaks.values()])
    figures = {
        **couplings.figures(),
        "dead_capsules": float((peak < DEAD_BELOW).double().mean()),
        "flip_rate": flips / samples if iterative else None,
    }
    return {k: v if v is not None and math.isfinite(v) else None for k, v in figures.items()}


class _Couplings:
    """Running sums over samples of each child's couplings, made to sum to 1."""

    def __init__(self) -> None:
        self.samples = 0
        self.entropy = self.total = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, recording: Recording, samples: int) -> None:
        found = recording.routed.couplings if recording.routed else None
        if found is None and recording.passes:
            found = recording.passes[-1]
        if found is None or (parents := found.shape[-1]) < 2:
            return
        clipped = found.reshape(samples, -1, parents).double().clamp(min=0).cpu()
        sums = clipped.sum(dim=-1, keepdim=True)
        shares = torch.where(sums > 0, clipped / sums, 1 / parents)
        entropy = torch.special.entr(shares).sum(dim=-1) / math.log(parents)
        self.entropy = self.entropy + entropy.mean(dim=1).sum()
        self.total = self.total + shares.sum(dim=0)
        self.squares = self.squares + shares.square().sum(dim=0)
        self.samples += samples

    def figures(self) -> Diagnostics:
        if not self.samples:
            return {"coupling_entropy": None, "input_dependence": None}
        variance = self.squares / self.samples - (self.total / self.samples).square()
        return {
            "coupling_entropy": float(self.entropy / self.samples),
            "input_dependence": float(variance.clamp(min=0).sqrt().mean()),
        }


@contextmanager
def _first_pass_only(routings: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for routing in routings:
            stack.callback(setattr, routing, "iterations", routing.iterations)
            routing.iterations = 1  # type: ignore[assignment]
        yield


def _routed_layers(module: nn.Module) -> list[RoutedLayer]:
    return [layer for layer in module.modules() if isinstance(layer, RoutedLayer)]
