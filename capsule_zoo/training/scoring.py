"""Running a network over samples without training it."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import RunError
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.step import count_correct
from capsule_zoo.training.world import World

_BATCH = 128
FAIR_TRIAL_STEPS = 20
"""Before this many steps, a sound network may not have begun to tell classes apart."""

_MOST_SAMPLES = 4096
_ROUNDING = 1e-6


@torch.no_grad()
@full_float32()
def score_samples(
    network: Model, samples: Samples, world: World, progress: Progress = silent, stage: str = ""
) -> Tensor:
    """Return ``(samples, classes)`` scores. Exactly one process computes each row."""
    network.eval()
    scores = torch.zeros(len(samples), network.num_classes, device=world.device)
    batches = torch.arange(len(samples), device=world.device).split(_BATCH)
    own = batches[world.rank :: world.size] if len(samples) else ()
    for done, indices in enumerate(own, 1):
        scores[indices] = network(samples.batch(indices, augment=False).inputs).scores.float()
        progress(stage, done, len(own))
    scores = world.total(scores)
    if broken := int((~scores.isfinite().all(dim=1)).sum()):
        raise RunError(
            f"The model gave NaN or infinite scores for {broken:,} of {len(scores):,} samples. "
            "With a plugin of your own, run capsule-zoo check on it."
        )
    return scores


def measure_accuracy(network: Model, samples: Samples, world: World) -> float:
    """Return the share of samples that the network gets right."""
    batches = torch.arange(len(samples), device=world.device).split(_BATCH)
    labels = torch.cat([samples.batch(indices, augment=False).labels for indices in batches])
    return float(count_correct(score_samples(network, samples, world), labels)) / len(samples)


@torch.no_grad()
def find_collapse(network: Model, samples: Samples, steps: int, device: torch.device) -> int | None:
    """Return the index of the one class that it gives to training samples of several, or None.

    After a very short training, that counts only if the scores ignore the input altogether.
    """
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    scores, labels = [], []
    for indices in order[:_MOST_SAMPLES].to(device).split(_BATCH):
        batch = samples.batch(indices, augment=False)
        scores.append(network(batch.inputs).scores.float())
        labels.append(batch.labels)
        winners = torch.cat(scores).argmax(dim=1).unique()
        if len(winners) > 1:
            return None
    if len(torch.cat(labels).unique()) < 2:
        return None
    every = torch.cat(scores)
    is_constant = (every - every[0]).abs().max() <= _ROUNDING * every.abs().max()
    return int(winners) if is_constant or steps >= FAIR_TRIAL_STEPS else None
