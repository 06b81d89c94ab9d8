"""Noticing that a trained network gives every sample the same class."""

import torch

from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Samples

FAIR_TRIAL_STEPS = 20
"""Before this many steps, a sound network may not have begun to tell classes apart."""

_BATCH = 128
_MOST_SAMPLES = 4096
_ROUNDING = 1e-6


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
