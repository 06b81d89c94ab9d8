"""The checks of a loss."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Output
from capsule_zoo.functional import length
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.suite import attempt, require

CLASSES, DIM = 5, 6


def _make_output(poses: Tensor) -> Output:
    return Output(length(poses), poses, logits=8 * length(poses) - 4)


class Checks(modules.ModuleChecks):
    check_batch_independence = None  # type: ignore[assignment]

    def draw_inputs(self, batch: int = 3) -> Tensor:
        poses = torch.randn(batch, CLASSES, DIM)
        return poses / length(poses, keepdim=True) * (0.05 + 0.9 * torch.rand(batch, CLASSES, 1))

    def run(self, module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
        targets = torch.arange(len(inputs), device=inputs.device) % CLASSES
        return modules.require_shape("result", module(_make_output(inputs), targets, 0.5))

    def check_batch_mean(self) -> None:
        loss, poses = self.copy_trained(), self.draw_inputs(CLASSES)
        advice = "Repeating each sample changes it. Take the mean over the batch, not the sum."
        modules.require_same(self.run(loss, poses.repeat(2, 1, 1)), self.run(loss, poses), advice)

    def check_prefers_the_target(self) -> None:
        loss, targets = self.build().eval(), torch.arange(CLASSES)
        lengths = 0.05 + 0.9 * torch.eye(CLASSES)
        output = _make_output(lengths[..., None].repeat(1, 1, DIM) / DIM**0.5)
        for progress in (0.0, 0.5, 1.0):
            right, wrong = (float(loss(output, t, progress)) for t in (targets, targets.roll(1)))
            require(
                right < wrong,
                f"At progress {progress}, right answers cost {right:.3g} and wrong ones "
                f"{wrong:.3g}. Training minimises the loss, and targets are class indices from 0.",
            )

    def check_without_logits(self) -> None:
        output = replace(_make_output(self.draw_inputs()), logits=None)
        with attempt("It needs output.logits, which is None if scores are lengths.", "warning"):
            modules.require_finite({"result": self.build()(output, torch.arange(3), 0.5)})

    def check_several_objects(self) -> None:
        output, targets = _make_output(self.draw_inputs()), torch.tensor([[0, 1], [1, 4], [2, 3]])
        advice = "capsule_zoo.functional.class_mask takes both forms."
        with attempt(f"It cannot train on targets shaped (batch, objects). {advice}", "warning"):
            result = modules.require_shape("result", self.build()(output, targets, 0.5))
            modules.require_finite(result)
