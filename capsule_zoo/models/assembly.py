"""Building a model from names and options."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo._base.files import StrPath
from capsule_zoo._base.memory import TRAINING_BYTES, require_memory
from capsule_zoo.contracts import InputShape
from capsule_zoo.models.model import Model
from capsule_zoo.models.parts import SLOTS, Parts, choose_parts
from capsule_zoo.registry.components import Component, Spec, resolve
from capsule_zoo.registry.config import Sections, merge, model_sections, sections_from
from capsule_zoo.registry.options import convert_option

DEFAULT_MODEL = "original-capsnet"
_LARGEST_SUGGESTION = 128


@dataclass(frozen=True)
class Blueprint:
    """A model and its parts, resolved and checked, that can be built for any input."""

    model: Component
    parts: Parts

    @classmethod
    def from_sections(
        cls,
        sections: Sections,
        *,
        default: str | None = None,
        backend: str = "auto",
        scene: bool | None = None,
    ) -> "Blueprint":
        """Resolve the component sections of a config; ``default`` is the model if it names none."""
        model = resolve("model", sections.get("model"), default=default)
        scene = model.cls.for_scenes if scene is None else scene
        return cls(model, choose_parts(model, sections, backend=backend, scene=scene))

    @property
    def components(self) -> dict[str, Component]:
        """The model and its parts, by kind."""
        return {"model": self.model, **self.parts.components}

    def for_restoring(self) -> "Blueprint":
        """Return this with each class's ``restore_options``, for weights about to be loaded."""
        chosen = {
            kind: replace(c, options={**c.options, **getattr(c.cls, "restore_options", {})})
            for kind, c in self.components.items()
        }
        return Blueprint(chosen.pop("model"), Parts(chosen, self.parts.backend))

    def build(self, input_shape: InputShape, num_classes: int, *, training: bool = False) -> Model:
        """Allocate the model, once a dry run has shown that it fits the input and the memory."""
        if min(*input_shape, num_classes) < 1:
            raise InputError(
                "The input shape and the number of classes must be positive, but got "
                f"{input_shape} and {num_classes}."
            )
        outline = self._outline(input_shape, num_classes)
        if outline is not None:
            count = sum(parameter.numel() for parameter in outline.parameters())
            require_memory(
                count * (TRAINING_BYTES if training else 4),
                f"The model '{self.model.name}', with {count:,} parameters for this input,",
                "Use a smaller input (for pictures: --set data.image_size=32), or fewer or "
                "smaller capsules.",
            )
        try:
            return self.model.build(input_shape, num_classes, self.parts)
        except TooSmallError as error:
            raise InputError(self._too_small(input_shape, num_classes, error)) from error

    def fits(self, input_shape: InputShape, num_classes: int) -> bool:
        """Whether an input of this shape is large enough for every kernel."""
        try:
            with torch.device("meta"):
                self.model.build(input_shape, num_classes, self.parts)
        except Exception as error:
            return not isinstance(error, TooSmallError)
        return True

    def _outline(self, input_shape: InputShape, num_classes: int) -> Model | None:
        """Build the model without storage; None if that fails, which the real build explains."""
        try:
            with torch.device("meta"):
                return self.model.build(input_shape, num_classes, self.parts)
        except Exception:
            return None

    def _too_small(self, input_shape: InputShape, num_classes: int, cause: Exception) -> str:
        channels, height, width = input_shape
        given = f"An input of {height}x{width} with {channels} channel(s)"
        for side in range(min(height, width) + 1, _LARGEST_SUGGESTION):
            if self.fits((channels, max(height, side), max(width, side)), num_classes):
                return (
                    f"{given} is too small for the model '{self.model.name}': {cause}. "
                    f"Use at least {side}x{side} (on a scene: --set preprocess.window={side | 1}), "
                    "or smaller kernels."
                )
        return (
            f"{given} does not suit the model '{self.model.name}': {cause}. Use other kernels or "
            "another front end; if it is a plugin, run capsule-zoo check frontend on it."
        )


def create_model(
    name: Spec | StrPath,
    *,
    input_shape: Sequence[int] | None = None,
    num_classes: int | None = None,
    frontend: Spec | None = None,
    routing: Spec | None = None,
    squash: Spec | None = None,
    decoder: Spec | None = None,
    loss: Spec | None = None,
    backend: str = "auto",
    **options: Any,
) -> Model:
    """Assemble a model from the registry.

    Args:
        name: A model's name or class, or a YAML file that describes one.
        input_shape: Channels, height and width. The model's own by default.
        num_classes: The model's own by default.
        frontend: Like ``routing``, ``squash``, ``decoder`` and ``loss``: a name, a mapping with
            ``name`` and options, or a class, in place of the model's default.
        backend: Where the routing runs.
        options: The model's own options.
    """
    parts = dict(zip(SLOTS, (frontend, routing, squash, decoder, loss), strict=True))
    sections = merge(model_sections(name), sections_from({"model": options, **parts}))
    blueprint = Blueprint.from_sections(sections, default=DEFAULT_MODEL, backend=backend)
    return build_for(blueprint, input_shape, num_classes)


def build_for(
    blueprint: Blueprint, input_shape: Sequence[int] | str | None, num_classes: int | None
) -> Model:
    """Build for sizes as a user gives them, with the model's own for any left out."""
    cls = blueprint.model.cls
    shape = cls.default_input_shape if input_shape is None else input_shape
    classes = cls.default_num_classes if num_classes is None else num_classes
    return blueprint.build(
        convert_option(shape, InputShape, "input_shape"),
        convert_option(classes, int, "num_classes"),
    )
