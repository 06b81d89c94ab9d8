"""The checks of a squash."""

import torch
from torch import Tensor, nn

from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import require_same, require_shape, require_unit_range
from capsule_zoo.testing.checks.suite import attempt, require

DIM = 6


class Checks(modules.ModuleChecks):
    def build(self) -> nn.Module:
        return self.component.build(DIM)

    def draw_inputs(self, batch: int = 3) -> Tensor:
        return torch.randn(batch, 5, DIM)

    def run(self, module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
        return require_shape("output", module(inputs), batch=len(inputs), capsules=5, dim=DIM)

    def check_each_capsule_alone(self) -> None:
        squash, poses = self.copy_trained(), self.draw_inputs(4)
        before, changed = squash(poses.clone()), poses.clone()
        changed[0, 0] = 3 * torch.randn(DIM)
        after = squash(changed).clone()
        after[0, 0] = before[0, 0]
        with attempt("Work along the last axis only: dim=-1."):
            require_same({"pose": after}, {"pose": before}, "Changing one capsule changes others.")
            for shape in ((20, DIM), (2, 2, 5, DIM)):
                found = {"pose": squash(poses.reshape(shape).clone())}
                require_same(found, {"pose": before.reshape(shape)}, f"Poses of {shape} differ.")

    def check_bounded(self) -> None:
        require(self.component.cls.bounded, "It declares bounded = False.", "skipped")
        poses = torch.randn(3, 50, DIM) * torch.logspace(-2, 3, 50)[:, None]
        lengths = self.build().eval()(poses).norm(dim=-1)
        advice = "They become class scores. If that is not meant, declare bounded = False."
        require_unit_range("lengths", lengths, advice)
        require(lengths.max() - lengths.min() > 0.01, f"Its lengths do not vary. {advice}")

    def check_float16_range(self) -> None:
        poses, squash = torch.zeros(3, 5, DIM), self.build().eval()
        poses[0, 0, 0] = 300
        otherwise = (
            "It cannot train with --precision fp16, where 1e-8 rounds to 0 and squares overflow "
            "from 256. capsule_zoo.functional.length computes in float32."
        )
        with attempt(otherwise, "warning"):
            expected = self.run(squash, poses.clone())
            require_same(self.run(squash, poses.half()), expected, "It differs from float32.", 1e-2)
