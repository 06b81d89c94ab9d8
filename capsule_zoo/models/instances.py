"""Modules that a program has built itself, in the place of a model's name."""

import copy
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules, InputShape, Output
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model
from capsule_zoo.models.parts import Parts
from capsule_zoo.registry import entry_for_class
from capsule_zoo.registry.config import Sections

_PASSING = ("training", "backend", "backend_used")


class Wrapper(Model):
    """Any module that returns an ``Output``, a capsule for each class, or logits."""

    def __init__(
        self, input_shape: InputShape, classes: int, parts: Parts, module: nn.Module
    ) -> None:
        super().__init__(input_shape, classes, parts)
        self.module = module

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        self.check_inputs(inputs)
        return as_output(self.module(inputs), self.loss.needs_lengths)


def as_output(out: object, independent: bool = False) -> Output:
    """Read what a module returns. ``independent`` scores need not sum to 1."""
    if isinstance(out, Output):
        return out
    if isinstance(out, Capsules):
        return Output(out.activation, out.pose, None, out.logits, out.loss, out.figures)
    if isinstance(out, Tensor) and out.ndim == 2:
        return Output(out.sigmoid() if independent else out.softmax(dim=1), logits=out)
    found = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
    raise InputError(
        f"A model returns (batch, classes) logits, Capsules or an Output: not {found}."
    )


@torch.no_grad()
def count_classes(module: nn.Module, input_shape: InputShape) -> int:
    """Run a batch through the module in evaluation mode, which also sizes any lazy layers."""
    device, was_training = next(module.parameters(), torch.empty(0)).device, module.training
    try:
        return as_output(module.eval()(torch.zeros(2, *input_shape, device=device))).scores.shape[1]
    except RuntimeError as error:
        raise InputError(
            f"The model fails on float32 samples of {input_shape}: {error}. Build it for that "
            "shape, and give it float32 weights with model.float()."
        ) from error
    finally:
        module.train(was_training)


def put_in_place(module: nn.Module, built: Model) -> Model:
    """Return the module itself as a model, if it takes and gives what ``built`` was built for."""
    shape, classes = built.input_shape, built.num_classes
    if (found := count_classes(module, shape)) != classes:
        raise InputError(
            f"The model gives {found} scores, and there are {classes} classes. Build it for "
            f"{classes}. To give a saved run a new head, train with init=run in place of model=."
        )
    if isinstance(module, Model):
        return module
    if not isinstance(built, Wrapper):
        raise InputError("This run holds a model that is built by its name. Leave model= out.")
    factors = getattr(module, "rate_factors", {})
    built.module, built.rate_factors = module, {f"module.{k}": v for k, v in factors.items()}
    return built


def find_instance_name(config: Mapping[str, Any]) -> str | None:
    """Return the name of a config's model, if it is one that ``name_module`` made up."""
    name = str(config.get("model", {}).get("name"))
    return name if re.fullmatch(r"module-.+-[0-9a-f]{6}", name) else None


def name_module(module: nn.Module, name: str | None = None) -> Sections:
    """Return sections from which this process can build the module again.

    They are those that it was built from, if it has not been changed since. Then they hold in any
    process. Otherwise, or under a given name, they name a class whose instances are copies of it.
    """
    if name is None and isinstance(module, Model) and module.built_from:
        with suppress(InputError):
            blueprint = Blueprint.from_sections(module.built_from)
            fresh = blueprint.rebuild(module.input_shape, module.num_classes)
            if describe_structure(fresh) == describe_structure(module):
                return copy.deepcopy(fresh.built_from)
    snapshot = copy.deepcopy(module).cpu()

    def copy_snapshot(cls: type, input_shape: InputShape, classes: int, parts: Parts) -> Model:
        twin = copy.deepcopy(snapshot)
        if not isinstance(twin, Model):
            return Wrapper(input_shape, classes, parts, twin)
        twin.input_shape, twin.num_classes = input_shape, classes
        return twin

    members: dict[str, Any] = {"__new__": copy_snapshot}
    if isinstance(module, Model):
        loss = entry_for_class("loss", type(module.loss)).qualified_name
        members |= {"recipe": module.recipe, "preprocessing": module.preprocessing}
        members |= {"defaults": {"loss": loss}}
    cls = type(name or f"module-{type(module).__name__}-{secrets.token_hex(3)}", (Model,), members)
    return {"model": {"name": entry_for_class("model", cls).qualified_name}}


def describe_structure(module: nn.Module) -> dict[str, object]:
    """Return by name what a state dict does not hold: classes, shapes and plain attributes."""
    found: dict[str, object] = {name: t.shape for name, t in module.state_dict().items()}
    for path, part in module.named_modules():
        found[path] = type(part).__qualname__
        for name, value in vars(part).items():
            if not name.startswith("_") and name not in _PASSING:
                is_plain = isinstance(value, int | float | str | tuple)
                found[f"{path}.{name}"] = repr(value) if is_plain else None
    return found
