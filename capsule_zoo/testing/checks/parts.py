"""The checks of a squash, a front end, a decoder and a loss."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape, Output
from capsule_zoo.functional import length
from capsule_zoo.testing.checks.modules import (
    ModuleChecks,
    require_finite,
    require_same,
    require_shape,
    require_unit_range,
)
from capsule_zoo.testing.checks.suite import Finding, attempt, require

CLASSES, DIM, IMAGE = 5, 6, (1, 28, 28)
# A front end may be meant for colour images, for cubes, or for grey images only.
SHAPES = ((3, 28, 32), (32, 13, 15), (32, 28, 32), (1, 28, 32))


class SquashChecks(ModuleChecks):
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


class FrontendChecks(ModuleChecks):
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


class DecoderChecks(ModuleChecks):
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


def _make_output(poses: Tensor) -> Output:
    return Output(length(poses), poses, logits=8 * length(poses) - 4)


class LossChecks(ModuleChecks):
    check_batch_independence = None  # type: ignore[assignment]

    def draw_inputs(self, batch: int = 3) -> Tensor:
        poses = torch.randn(batch, CLASSES, DIM)
        return poses / length(poses, keepdim=True) * (0.05 + 0.9 * torch.rand(batch, CLASSES, 1))

    def run(self, module: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
        targets = torch.arange(len(inputs), device=inputs.device) % CLASSES
        return require_shape("result", module(_make_output(inputs), targets, 0.5))

    def check_batch_mean(self) -> None:
        loss, poses = self.copy_trained(), self.draw_inputs(CLASSES)
        advice = "Repeating each sample changes it. Take the mean over the batch, not the sum."
        require_same(self.run(loss, poses.repeat(2, 1, 1)), self.run(loss, poses), advice)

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
            require_finite({"result": self.build()(output, torch.arange(3), 0.5)})

    def check_several_objects(self) -> None:
        output, targets = _make_output(self.draw_inputs()), torch.tensor([[0, 1], [1, 4], [2, 3]])
        advice = "capsule_zoo.functional.class_mask takes both forms."
        with attempt(f"It cannot train on targets shaped (batch, objects). {advice}", "warning"):
            require_finite(require_shape("result", self.build()(output, targets, 0.5)))
