"""The checks of a decoder."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape
from capsule_zoo.testing.checks.modules import ModuleChecks, require_shape
from capsule_zoo.testing.checks.suite import Finding, attempt

CLASSES, DIM, IMAGE = 5, 6, (1, 28, 28)


class Checks(ModuleChecks):
    def build(self) -> nn.Module:
        return self.component.build(CLASSES, DIM, IMAGE)

    def draw_inputs(self, batch: int = 3) -> Tensor:
        kept = torch.arange(CLASSES) == torch.randint(CLASSES, (batch, 1))
        return 0.4 * torch.randn(batch, CLASSES, DIM) * kept[..., None]

    def run(self, module: nn.Module, inputs: Tensor, size: InputShape = IMAGE) -> dict[str, Tensor]:
        rebuilt = module(inputs)
        axes = {"batch": len(inputs), "channels": size[0], "height": size[1], "width": size[2]}
        return {} if rebuilt is None else require_shape("reconstruction", rebuilt, **axes)

    def check_output_sizes(self) -> None:
        decoder = self.component
        on_scenes = replace(decoder, options={**decoder.options, **decoder.cls.scene_options})
        for chosen, shape in ((decoder, (3, 36, 40)), (on_scenes, (30, 9, 9))):
            with attempt(f"It fails for an output of {shape}. Take every size from output_shape."):
                try:
                    module = chosen.build(CLASSES, DIM, shape)
                except InputError as refusal:
                    raise Finding(f"It refuses to rebuild {shape}: {refusal}", "warning") from None
                self.run(module.eval(), self.draw_inputs(), shape)
