"""One of several processes that take a step together; the main one saves what it saw."""

import sys
from functools import partial

import torch
from safetensors.torch import save_file

import capsule_zoo as cz
from capsule_zoo.images import ImageSet
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples
from capsule_zoo.training.launch import join_processes
from capsule_zoo.training.loop import Trainer
from capsule_zoo.training.scoring import score_samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World


def observe(world):
    """Seven samples divide unevenly, and 300 make three batches to score."""
    torch.manual_seed(0)
    network = cz.create_model(
        "original-capsnet", frontend={"name": "conv", "channels": [8]}, primary_types=2
    )
    images = ImageSet(torch.rand(300, 1, 28, 28).numpy(), torch.randint(10, (300,)).numpy())
    everything, batch = (
        ImageSamples(images.subset(torch.arange(n).numpy()), ImageAugmentSettings(), world.device)
        for n in (300, 7)
    )
    seen = {"scores": score_samples(network, everything, world)}
    trainer = Trainer(network, TrainSettings(epochs=1, batch_size=7), world)
    trainer.fit(batch)
    seen["loss"] = torch.tensor(trainer.history[0]["loss"])
    return seen | {name: parameter.grad for name, parameter in network.named_parameters()}


if __name__ == "__main__":
    with join_processes("cpu", None, partial(observe)) as world:
        together = observe(world)
    if world.is_main:
        save_file({k: v.contiguous() for k, v in together.items()}, sys.argv[1] + "/together")
        alone = observe(World(world.device))
        save_file({k: v.contiguous() for k, v in alone.items()}, sys.argv[1] + "/alone")
