"""The checks of a front end."""

from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import InputShape
from capsule_zoo.testing.checks.modules import ModuleChecks, require_same
from capsule_zoo.testing.checks.suite import attempt, require

# A front end may be meant for colour images, for cubes, or for grey images only.
SHAPES = ((3, 28, 32), (32, 13, 15), (32, 28, 32), (1, 28, 32))


class Checks(ModuleChecks):
    @cached_property
    def shape(self) -> InputShape:
        for shape in SHAPES:
            with suppress(ValueError, RuntimeError):
                self.component.build(shape).eval()(torch.rand(3, *shape))
                return shape
        return SHAPES[0]

    def build(self) -> nn.Module:
        return self.component.build(self.shape)

    def draw_inputs(self, batch: int = 3) -> Tensor:
        return torch.rand(batch, *self.shape)

    def run(self, module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
        features = module(inputs)
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        is_map = isinstance(features, Tensor) and features.ndim == 4 and found[0] == len(inputs)
        require(is_map, f"It must return (batch, channels, height, width), but gave {found}.")
        return {"feature map": features}

    def check_input_sizes(self) -> None:
        for shape in ((self.shape[0], 36, 36), (self.shape[0], 40, 48)):
            with attempt(f"It fails on an input of {shape}. Take every size from input_shape."):
                self.run(self.component.build(shape).eval(), torch.rand(3, *shape))

    def check_slidable(self) -> None:
        frontend, (channels, height, width) = self.copy_trained(), self.shape
        require(frontend.slidable, "It is not slidable, so scenes go patch by patch.", "skipped")
        tile = torch.rand(1, channels, height + 3, width + 5)
        with attempt(
            "It declares slidable = True, but a larger input does not give the features of each "
            "of its windows. That takes stride 1, no spatial padding and no statistics over space."
        ):
            whole, window = frontend(tile.clone()), frontend(tile[..., 1:-2, 2:-3].clone())
            require(whole[..., 1:-2, 2:-3].shape == window.shape, "The map's size is wrong.")
            require_same({"map": whole[..., 1:-2, 2:-3]}, {"map": window}, "The values are wrong.")
