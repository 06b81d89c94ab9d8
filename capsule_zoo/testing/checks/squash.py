"""The checks of a squash."""

import torch
from torch import Tensor, nn

from capsule_zoo.registry.components import Component
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import Results, attempt, require_same, shaped
from capsule_zoo.testing.results import Checks, Limitation, NotApplicable, require

DIM = 6


def checks(squash: Component) -> Checks:
    subject = _Squash(squash)
    return modules.checks(subject) | {
        "each-capsule-alone": subject.each_capsule_alone,
        "bounded": subject.bounded,
        "float16-range": subject.float16_range,
    }


class _Squash(modules.Subject):
    def __init__(self, squash: Component) -> None:
        self.squash = squash

    def build(self) -> nn.Module:
        return self.squash.build(DIM)

    def inputs(self, batch: int) -> Tensor:
        return torch.randn(batch, 5, DIM)

    def run(self, module: nn.Module, inputs: Tensor) -> Results:
        return shaped("output", module(inputs), inputs.shape, "..., dim")

    @torch.no_grad()
    def each_capsule_alone(self) -> None:
        squash, poses = self.trained(), self.inputs(4)
        before = self.run(squash, poses.clone())["output"]
        changed = poses.clone()
        changed[0, 0] = 3 * torch.randn(DIM)
        after = self.run(squash, changed)["output"].clone()
        after[0, 0] = before[0, 0]
        advice = "Work along the last axis only: dim=-1."
        require_same(
            {"output": after}, {"output": before}, f"Changing one capsule changes others. {advice}"
        )
        for shape in ((20, DIM), (2, 2, 5, DIM)):
            with attempt(f"It fails on poses shaped {shape}. {advice}"):
                found = self.run(squash, poses.reshape(shape).clone())
                require_same(found, {"output": before.reshape(shape)}, "They give another result.")

    @torch.no_grad()
    def bounded(self) -> None:
        if not self.squash.cls.bounded:
            raise NotApplicable("It declares bounded = False.")
        poses = torch.randn(3, 50, DIM) * torch.logspace(-2, 3, 50)[:, None]
        lengths = self.run(self.build().eval(), poses)["output"].norm(dim=-1)
        low, high = float(lengths.min()), float(lengths.max())
        require(
            high <= 1 + 1e-4 and high - low > 0.01,
            f"Its lengths become class scores and must vary within [0, 1], but span {low:.3g} to "
            f"{high:.3g}. If that is meant, declare bounded = False in the class.",
        )

    @torch.no_grad()
    def float16_range(self) -> None:
        poses, squash = torch.zeros(3, 5, DIM), self.build().eval()
        poses[0, 0, 0] = 300
        otherwise = (
            "It cannot train with --precision fp16, where 1e-8 rounds to 0 and squares overflow "
            "from 256. capsule_zoo.functional.length computes in float32."
        )
        with attempt(otherwise, Limitation):
            expected = self.run(squash, poses.clone())
            require_same(self.run(squash, poses.half()), expected, "It differs from float32.", 1e-2)
