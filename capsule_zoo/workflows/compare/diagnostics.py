"""Whether a trained routing does anything: its couplings, dead capsules and changed predictions."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.contracts import Capsules
from capsule_zoo.layers.routed import Recording, RoutedLayer, as_capsules
from capsule_zoo.models.model import Model
from capsule_zoo.models.summary import list_routed_layers
from capsule_zoo.runs.classifier import Job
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
    if not list_routed_layers(classifier):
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
    layers = list_routed_layers(network)
    iterative: Any = [layer.routing for layer in layers if hasattr(layer.routing, "iterations")]
    peaks = dict.fromkeys(layers, torch.tensor(0.0))
    sums: Counter[str] = Counter()

    def note_peak(layer: RoutedLayer, arguments: tuple[Tensor | Capsules, ...]) -> None:
        activation = as_capsules(arguments[0]).activation.amax(dim=0).cpu()
        peaks[layer] = torch.maximum(peaks[layer], activation)

    for inputs in batches:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(note_peak))
            recording = stack.enter_context(layers[-1].recording())
            predicted = network(inputs).scores.argmax(dim=1)
        sums.update(_sum_couplings(recording, len(inputs)), samples=len(inputs))
        with ExitStack() as stack:
            for routing in iterative:
                stack.callback(setattr, routing, "iterations", routing.iterations)
                routing.iterations = 1
            if iterative:
                sums["flips"] += int((network(inputs).scores.argmax(dim=1) != predicted).sum())
    means: dict[str, Any] = {name: total / sums["samples"] for name, total in sums.items()}
    if "shares" in means:
        means["spread"] = (means["squares"] - means["shares"] ** 2).clamp(min=0).sqrt().mean()
    peak = torch.cat([values.flatten() for values in peaks.values()])
    figures = {
        "coupling_entropy": means.get("entropy", math.nan),
        "input_dependence": means.get("spread", math.nan),
        "dead_capsules": (peak < DEAD_BELOW).double().mean(),
        "flip_rate": means.get("flips", math.nan),
    }
    return {name: float(v) if math.isfinite(v) else None for name, v in figures.items()}


def _sum_couplings(recording: Recording, samples: int) -> dict[str, Any]:
    """Make each child's couplings sum to 1, and add up their moments over the samples."""
    found = recording.routed.couplings if recording.routed else None
    if found is None and recording.passes:
        found = recording.passes[-1]
    if found is None or (parents := found.shape[-1]) < 2:
        return {}
    clipped = found.reshape(samples, -1, parents).double().clamp(min=0).cpu()
    totals = clipped.sum(dim=-1, keepdim=True)
    shares = torch.where(totals > 0, clipped / totals, 1 / parents)
    entropy = torch.special.entr(shares).sum(dim=-1).mean(dim=1) / math.log(parents)
    return {"entropy": entropy.sum(), "shares": shares.sum(0), "squares": shares.square().sum(0)}
