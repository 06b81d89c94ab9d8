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
from capsule_zoo.models.model import Model
from capsule_zoo.models.parts import choose_parts
from capsule_zoo.registry.components import Component
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import (
    Results,
    attempt,
    require_finite,
    require_same,
    shaped,
)
from capsule_zoo.testing.results import Checks, NotApplicable, require

CLASSES = 5


def checks(model: Component) -> Checks:
    subject = _Model(model)
    return modules.checks(subject) | {
        "scores": subject.scores,
        "no-label-leak": subject.no_label_leak,
        "input-sizes": subject.input_sizes,
        "primary-capsules": subject.primary_capsules,
        "scan": subject.scan,
    }


class _Model(modules.Subject):
    def __init__(self, model: Component) -> None:
        self.model = model
        self.shape: InputShape = model.cls.default_input_shape

    @cached_property
    def blueprint(self) -> Blueprint:
        kind = self.model.cls.usual_data_kind()
        return Blueprint(self.model, choose_parts(self.model, {}, backend="auto", data_kind=kind))

    def build(self) -> Model:
        return self.blueprint.build(self.shape, CLASSES)

    def inputs(self, batch: int) -> Tensor:
        return torch.rand(batch, *self.shape)

    def run(self, module: Any, inputs: Tensor, labels: Tensor | None = None) -> Results:
        batch = len(inputs)
        if module.training:
            labels = torch.arange(batch, device=inputs.device) % CLASSES
        out = module(inputs) if labels is None else module(inputs, labels)
        require(
            isinstance(out, Output),
            f"forward must return capsule_zoo.Output, but gave {type(out).__name__}.",
        )
        results = shaped("scores", out.scores, (batch, CLASSES), "batch, classes")
        if out.logits is not None:
            results |= shaped("logits", out.logits, (batch, CLASSES), "batch, classes")
        if out.poses is not None:
            shape = (batch, CLASSES, out.poses.shape[-1])
            results |= shaped("poses", out.poses, shape, "batch, classes, dim")
        if out.reconstruction is not None:
            axes = "batch, channels, height, width"
            results |= shaped("reconstruction", out.reconstruction, inputs.shape, axes)
        return results

    @torch.no_grad()
    def scores(self) -> None:
        model = self.trained()
        out = model(torch.cat([self.inputs(2), 20 * torch.randn(1, *self.shape)]))
        low, high = float(out.scores.min()), float(out.scores.max())
        require(
            low >= 0 and high <= 1 + 1e-4,
            f"Its scores must lie in [0, 1], but span {low:.3g} to {high:.3g}. Return real-valued "
            "ones as logits, and their softmax as the scores.",
        )
        with attempt("Its own loss fails on its output."):
            require_finite({"loss": model.loss(out, torch.arange(3), 0.5)})

    @torch.no_grad()
    def no_label_leak(self) -> None:
        model, inputs = self.trained(), self.inputs(2)
        unlabelled = self.run(model, inputs)
        for labels in ([0, 1], [1, 2]):
            require_same(
                self.run(model, inputs, torch.tensor(labels)),
                unlabelled,
                "In evaluation its output depends on the labels. Mask the decoder by the labels "
                "only if self.training, and otherwise by the highest score.",
                1e-6,
            )

    def input_sizes(self) -> None:
        channels, height, width = self.shape
        for shape in ((channels, height + 8, width + 8), (channels + 2, height + 12, width + 14)):
            with attempt(f"It fails on an input of {shape}. Take every size from input_shape."):
                self._try(shape)
        tiny = (channels, 1, 1)
        otherwise = f"An input of {tiny} must work, or raise capsule_zoo.TooSmallError when built."
        with attempt(otherwise), suppress(InputError):
            self._try(tiny)

    @torch.no_grad()
    def _try(self, shape: InputShape) -> None:
        # A large model need not be allocated, unless it reads values.
        with suppress(Exception), torch.device("meta"):
            self.run(
                self.model.build(shape, CLASSES, self.blueprint.parts).eval(), torch.rand(2, *shape)
            )
            return
        self.run(self.blueprint.build(shape, CLASSES).eval(), torch.rand(2, *shape))

    @torch.no_grad()
    def primary_capsules(self) -> None:
        channels, height, width = self.shape
        moved = _capsules_moved(self.trained(), self.inputs(1))
        if moved is None:
            # At its own size, its primary capsules may have only one position.
            larger = (channels, height + 2, width + 4)
            with suppress(Exception):
                model = self.blueprint.build(larger, CLASSES).eval()
                moved = _capsules_moved(model, torch.rand(1, *larger))
        if moved is None:
            raise NotApplicable("No feature map of several positions is cut into its capsules.")
        found, types = moved
        require(
            found <= types,
            f"A change at one position moves {found} primary capsules, but a position has only "
            f"{types}: capsules mix positions. Split the channels into (types, dim), move dim "
            "last, and only then flatten.",
        )

    @torch.no_grad()
    def scan(self) -> None:
        model, (channels, height, width) = self.trained(), self.shape
        if not model.can_scan:
            raise NotApplicable("It classifies scenes patch by patch.")
        tile = torch.rand(1, channels, height + 1, width + 2)
        corners = [(row, col) for row in range(2) for col in range(3)]
        windows = torch.cat([tile[..., r : r + height, c : c + width] for r, c in corners])
        require_same(
            shaped("scores", model.scan(tile), (2, 3, CLASSES), "rows, cols, classes"),
            {"scores": model(windows).scores.unflatten(0, (2, 3))},
            "scan does not give what forward gives for each window.",
        )


def _capsules_moved(model: Model, inputs: Tensor) -> tuple[int, int] | None:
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
