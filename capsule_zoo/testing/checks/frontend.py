"""The checks of a front end."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import InputShape
from capsule_zoo.registry.components import Component
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import Results, attempt, require_same
from capsule_zoo.testing.results import Checks, NotApplicable, require

# A front end may be meant for colour images, for cubes, or for grey images only.
SHAPES = ((3, 28, 32), (32, 13, 15), (32, 28, 32), (1, 28, 32))


def checks(frontend: Component) -> Checks:
    subject = _Frontend(frontend)
    return modules.checks(subject) | {
        "input-sizes": subject.input_sizes,
        "slidable": subject.slidable,
    }


class _Frontend(modules.Subject):
    def __init__(self, frontend: Component) -> None:
        self.frontend = frontend

    @cached_property
    def shape(self) -> InputShape:
        for shape in SHAPES:
            try:
                with torch.no_grad():
                    self.frontend.build(shape).eval()(torch.rand(3, *shape))
            except (ValueError, RuntimeError):
                continue
            return shape
        return SHAPES[0]

    def build(self) -> nn.Module:
        return self.frontend.build(self.shape)

    def inputs(self, batch: int) -> Tensor:
        return torch.rand(batch, *self.shape)

    def run(self, module: Any, inputs: Tensor) -> Results:
        features = module(inputs)
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        require(
            isinstance(features, Tensor) and features.ndim == 4 and len(features) == len(inputs),
            f"It must return (batch, channels, height, width), but gave {found}.",
        )
        return {"feature map": features}

    @torch.no_grad()
    def input_sizes(self) -> None:
        for shape in ((self.shape[0], 36, 36), (self.shape[0], 40, 48)):
            with attempt(f"It fails on an input of {shape}. Take every size from input_shape."):
                self.run(self.frontend.build(shape).eval(), torch.rand(3, *shape))

    @torch.no_grad()
    def slidable(self) -> None:
        frontend, (channels, height, width) = self.trained(), self.shape
        if not frontend.slidable:
            raise NotApplicable("It is not slidable, so scenes are classified patch by patch.")
        otherwise = (
            "It declares slidable = True, but a larger input does not give the features of each "
            "of its windows. That takes stride 1, no spatial padding and no statistics over space."
        )
        tile = torch.rand(1, channels, height + 3, width + 5)
        with attempt(otherwise):
            whole = self.run(frontend, tile.clone())["feature map"]
            window = self.run(frontend, tile[..., 1 : 1 + height, 2 : 2 + width].clone())
            rows, cols = window["feature map"].shape[2:]
            require(whole.shape[2:] == (rows + 3, cols + 5), "The feature map's size is wrong.")
        require_same({"feature map": whole[..., 1 : 1 + rows, 2 : 2 + cols]}, window, otherwise)
