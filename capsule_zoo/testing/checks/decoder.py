"""The checks of a decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import Results, attempt, shaped
from capsule_zoo.testing.results import Checks, Limitation

CLASSES, DIM, IMAGE = 5, 6, (1, 28, 28)


def checks(decoder: Component) -> Checks:
    subject = _Decoder(decoder)
    return modules.checks(subject) | {"output-sizes": subject.output_sizes}


class _Decoder(modules.Subject):
    def __init__(self, decoder: Component) -> None:
        self.decoder = decoder

    def build(self) -> nn.Module:
        return self.decoder.build(CLASSES, DIM, IMAGE)

    def inputs(self, batch: int) -> Tensor:
        kept = torch.arange(CLASSES) == torch.randint(CLASSES, (batch, 1))
        return 0.4 * torch.randn(batch, CLASSES, DIM) * kept[..., None]

    def run(self, module: Any, inputs: Tensor, shape: tuple[int, ...] = IMAGE) -> Results:
        rebuilt = module(inputs)
        if rebuilt is None:
            return {}
        axes = "batch, channels, height, width"
        return shaped("reconstruction", rebuilt, (len(inputs), *shape), axes)

    @torch.no_grad()
    def output_sizes(self) -> None:
        options = {**self.decoder.options, **self.decoder.cls.scene_options}
        on_scenes = resolve("decoder", {"name": self.decoder.cls, **options})
        for decoder, shape in ((self.decoder, (3, 36, 40)), (on_scenes, (30, 9, 9))):
            with attempt(f"It fails for an output of {shape}. Take every size from output_shape."):
                try:
                    module = decoder.build(CLASSES, DIM, shape)
                except InputError as refusal:
                    raise Limitation(f"It refuses to rebuild {shape}: {refusal}") from None
                self.run(module.eval(), self.inputs(3), shape)
