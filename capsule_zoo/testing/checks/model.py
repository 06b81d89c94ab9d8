"""The checks of a model."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import InputShape, Output
from capsule_zoo.layers.routed import RoutedLayer, as_capsules
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import scan_matches_forward
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import require_same, require_shape
from capsule_zoo.testing.checks.suite import Finding, attempt, require

CLASSES = 5


class ModelChecks(modules.ModuleChecks):
    @property
    def shape(self) -> InputShape:
        return self.component.cls.default_input_shape

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint.from_sections({"model": self.component})

    def build(self) -> nn.Module:
        return self.blueprint.build(self.shape, CLASSES)

    def draw_inputs(self, batch: int = 3) -> Tensor:
        return torch.rand(batch, *self.shape)

    def run(self, module: Any, inputs: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        if module.training:
            labels = torch.arange(len(inputs), device=inputs.device) % CLASSES
        out = module(inputs) if labels is None else module(inputs, labels)
        found = type(out).__name__
        require(isinstance(out, Output), f"forward must return capsule_zoo.Output, not {found}.")
        by_class = {"batch": len(inputs), "classes": CLASSES}
        results = require_shape("scores", out.scores, **by_class)
        if out.logits is not None:
            results |= require_shape("logits", out.logits, **by_class)
        if out.poses is not None:
            results |= require_shape("poses", out.poses, **by_class, dim=out.poses.shape[-1])
        if out.reconstruction is not None:
            axes = dict(zip(("batch", "channels", "height", "width"), inputs.shape, strict=True))
            results |= require_shape("reconstruction", out.reconstruction, **axes)
        return results

    def check_scores(self) -> None:
        model = self.copy_trained()
        out = model(torch.cat([self.draw_inputs(2), 20 * torch.randn(1, *self.shape)]))
        advice = "Return real-valued ones as logits, and their softmax as the scores."
        modules.require_unit_range("scores", out.scores, advice)
        with attempt("Its own loss fails on its output."):
            modules.require_finite({"loss": model.loss(out, torch.arange(3), 0.5)})

    def check_no_label_leak(self) -> None:
        model, inputs = self.copy_trained(), self.draw_inputs(2)
        unlabelled = self.run(model, inputs)
        otherwise = (
            "In evaluation its output depends on the labels. Mask the decoder by the labels only "
            "if self.training, and otherwise by the highest score."
        )
        for labels in torch.tensor([[0, 1], [1, 2]]):
            require_same(self.run(model, inputs, labels), unlabelled, otherwise, 1e-6)

    def check_input_sizes(self) -> None:
        channels, height, width = self.shape
        for shape in ((channels, height + 8, width + 8), (channels + 2, height + 12, width + 14)):
            with attempt(f"It fails on an input of {shape}. Take every size from input_shape."):
                self._run_at(shape)
        otherwise = "An input of one pixel must work, or raise TooSmallError when built."
        with attempt(otherwise), suppress(InputError):
            self._run_at((channels, 1, 1))

    def _run_at(self, shape: InputShape) -> dict[str, Tensor]:
        # A large model need not be allocated, unless it reads values.
        with suppress(Exception), torch.device("meta"):
            model = self.component.build(shape, CLASSES, self.blueprint.parts)
            return self.run(model.eval(), torch.rand(2, *shape))
        return self.run(self.blueprint.build(shape, CLASSES).eval(), torch.rand(2, *shape))

    def check_primary_capsules(self) -> None:
        moved = _count_moved_capsules(self.copy_trained(), self.draw_inputs(1))
        if moved is None:  # At its own size, its primary capsules may have only one position.
            larger = (self.shape[0], self.shape[1] + 2, self.shape[2] + 4)
            with suppress(Exception):
                model = self.blueprint.build(larger, CLASSES).eval()
                moved = _count_moved_capsules(model, torch.rand(1, *larger))
        if moved is None:
            raise Finding("No feature map of several positions is cut into capsules.", "skipped")
        found, types = moved
        require(
            found <= types,
            f"A change at one position moves {found} primary capsules of {types}: capsules mix "
            "positions. Split the channels into (types, dim), move dim last, and then flatten.",
        )

    def check_scan(self) -> None:
        model = self.copy_trained()
        require(model.can_scan, "It classifies scenes patch by patch.", "skipped")
        otherwise = "scan does not give what forward gives for each window: (rows, cols, classes)."
        require(scan_matches_forward(model, torch.device("cpu")), otherwise)


def _count_moved_capsules(model: nn.Module, inputs: Tensor) -> tuple[int, int] | None:
    """Change one position of the last convolution's output before the first capsule layer.

    Returns how many of that layer's children move, and how many lie at each position. None if
    the children are not that output, rearranged.
    """
    maps: list[tuple[nn.Module, torch.Size]] = []
    children: list[Tensor] = []

    def note_map(conv: nn.Module, _: Any, output: Tensor) -> None:
        if not children:
            maps.append((conv, output.shape[1:]))

    def note_children(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        children.extend(as_capsules(given).pose[0].clone() for given in arguments[:1])

    def disturb(conv: nn.Module, _: Any, output: Tensor) -> None:
        output[:, :, 0, -1] += 10 * (output.std() + 0.1) * torch.randn(output.shape[:2])

    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(note_map)
        elif isinstance(module, RoutedLayer):
            module.register_forward_pre_hook(note_children)
    model(inputs.clone())
    if not (maps and children):
        return None
    (conv, size), before = maps[-1], children[0]
    (count, dim), positions = before.shape, size[1:].numel()
    # Matrix capsules have a further channel for the activation.
    if positions == 1 or size.numel() not in (count * dim, count * (dim + 1)):
        return None
    conv.register_forward_hook(disturb)
    children.clear()
    model(inputs.clone())
    change = (children[0] - before).abs().amax(dim=-1)
    found = int((change > 1e-2 * change.max()).sum())
    # No rearrangement spreads a position over more capsules than it has channels; attention may.
    return (found, count // positions) if found <= size[0] else None
