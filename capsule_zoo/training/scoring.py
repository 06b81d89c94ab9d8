"""Running a network over samples without training it."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import RunError
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.step import count_correct
from capsule_zoo.training.world import World

_BATCH = 128


@torch.no_grad()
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
