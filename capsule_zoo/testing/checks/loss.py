"""The checks of a loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Output
from capsule_zoo.functional import length
from capsule_zoo.registry.components import Component
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import (
    Results,
    attempt,
    require_finite,
    require_same,
    shaped,
)
from capsule_zoo.testing.results import Checks, Limitation, require

CLASSES, DIM = 5, 6


def checks(loss: Component) -> Checks:
    subject = _Loss(loss)
    common = modules.checks(subject)
    del common["batch-independence"]
    return common | {
        "batch-mean": subject.batch_mean,
        "prefers-the-target": subject.prefers_the_target,
        "without-logits": subject.without_logits,
        "several-objects": subject.several_objects,
    }


def _output(poses: Tensor) -> Output:
    lengths = length(poses)
    return Output(lengths, poses, logits=8 * lengths - 4)


class _Loss(modules.Subject):
    def __init__(self, loss: Component) -> None:
        self.loss = loss

    def build(self) -> nn.Module:
        return self.loss.build()

    def inputs(self, batch: int) -> Tensor:
        poses = torch.randn(batch, CLASSES, DIM)
        return poses / length(poses, keepdim=True) * (0.05 + 0.9 * torch.rand(batch, CLASSES, 1))

    def run(self, module: Any, inputs: Tensor) -> Results:
        targets = torch.arange(len(inputs), device=inputs.device) % CLASSES
        return shaped("result", module(_output(inputs), targets, 0.5), (), "a scalar")

    @torch.no_grad()
    def batch_mean(self) -> None:
        loss, poses = self.trained(), self.inputs(CLASSES)
        require_same(
            self.run(loss, poses.repeat(2, 1, 1)),
            self.run(loss, poses),
            "Repeating each sample changes it, so its weight against the reconstruction would "
            "depend on the batch size. Take the mean over the batch, not the sum.",
        )

    @torch.no_grad()
    def prefers_the_target(self) -> None:
        loss, targets = self.build().eval(), torch.arange(CLASSES)
        output = _output((0.05 + 0.9 * torch.eye(CLASSES))[..., None].repeat(1, 1, DIM) / DIM**0.5)
        for progress in (0.0, 0.5, 1.0):
            right, wrong = (float(loss(output, t, progress)) for t in (targets, targets.roll(1)))
            require(
                right < wrong,
                f"At progress {progress}, right answers cost {right:.3g} and wrong ones "
                f"{wrong:.3g}. Training minimises the loss, and targets are class indices from 0.",
            )

    def without_logits(self) -> None:
        output = replace(_output(self.inputs(3)), logits=None)
        otherwise = "It needs output.logits, which is None where the scores are capsule lengths."
        with attempt(otherwise, Limitation):
            require_finite({"result": self.build()(output, torch.arange(3), 0.5)})

    def several_objects(self) -> None:
        output, targets = _output(self.inputs(3)), torch.tensor([[0, 1], [1, 4], [2, 3]])
        otherwise = (
            "It cannot train on images with several objects, whose targets are (batch, objects). "
            "capsule_zoo.functional.class_mask takes both forms."
        )
        with attempt(otherwise, Limitation):
            require_finite(shaped("result", self.build()(output, targets, 0.5), (), "a scalar"))
