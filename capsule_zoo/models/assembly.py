"""Building a model from names and options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo._base.memory import TRAINING_BYTES, require_memory
from capsule_zoo.contracts import InputShape
from capsule_zoo.models.model import Model
from capsule_zoo.models.parts import Parts, choose_parts
from capsule_zoo.models.summary import count_parameters
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import Component, Spec, resolve
from capsule_zoo.registry.options import convert_option

_LARGEST_SUGGESTION = 128


@dataclass(frozen=True)
class Blueprint:
    """A model and its parts, resolved and checked, that can be built for any input."""

    model: Component
    parts: Parts

    @classmethod
    def from_sections(
        cls, sections: Mapping[str, Spec], *, data_kind: str | None = None, backend: str = "auto"
    ) -> "Blueprint":
        """Resolve a config's components for a kind of data; by default, the model's usual one."""
        default = default_name(f"{data_kind or 'image'} model")
        model = resolve("model", sections.get("model"), default=default)
        data_kind = data_kind or model.cls.usual_data_kind()
        return cls(model, choose_parts(model, sections, backend=backend, data_kind=data_kind))

    @property
    def components(self) -> dict[str, Component]:
        """The model and its parts, by kind."""
        return {"model": self.model, **self.parts.components}

    def rebuild(self, input_shape: Sequence[int], classes: int) -> Model:
        """Build it to take weights: with ``restore_options``, in a random state of its own."""
        chosen = {
            kind: replace(c, options={**c.options, **getattr(c.cls, "restore_options", {})})
            for kind, c in self.components.items()
        }
        blueprint = Blueprint(chosen.pop("model"), Parts(chosen, self.parts.backend))
        with torch.random.fork_rng(devices=[]):
            return blueprint.build(input_shape, classes)

    def build(
        self, input_shape: Sequence[int] | str | None, classes: int | None, training: bool = False
    ) -> Model:
        """Allocate the model, if it fits the input and the memory. None takes its own sizes."""
        shape = self.model.cls.default_input_shape if input_shape is None else input_shape
        classes = self.model.cls.default_num_classes if classes is None else classes
        sizes: InputShape = convert_option(shape, InputShape, "input_shape")
        count: int = convert_option(classes, int, "num_classes")
        if min(*sizes, count) < 1:
            raise InputError(f"The input shape {sizes} and the {count} classes must be positive.")
        try:
            parameters = count_parameters(self._build_without_storage(sizes, count))
        except Exception:  # The real build says why.
            parameters = 0
        require_memory(
            parameters * (TRAINING_BYTES if training else 4),
            f"The model '{self.model.name}', with {parameters:,} parameters for this input,",
            "Use a smaller input (for pictures: --set data.image_size=32), or fewer or smaller "
            "capsules.",
        )
        try:
            model: Model = self.model.build(sizes, count, self.parts)
        except TooSmallError as error:
            raise InputError(self._describe_misfit(sizes, count, error)) from error
        model.built_from = {
            kind: component.section() | {"name": component.entry.qualified_name}
            for kind, component in self.components.items()
        }
        return model

    def fits(self, input_shape: InputShape, num_classes: int) -> bool:
        """Whether an input of this shape is large enough for every kernel."""
        try:
            self._build_without_storage(input_shape, num_classes)
        except Exception as error:
            return not isinstance(error, TooSmallError)
        return True

    def _build_without_storage(self, input_shape: InputShape, num_classes: int) -> Model:
        with torch.device("meta"):
            return self.model.build(input_shape, num_classes, self.parts)

    def _describe_misfit(self, input_shape: InputShape, num_classes: int, cause: Exception) -> str:
        channels, height, width = input_shape
        given = f"An input of {height}x{width} with {channels} channel(s)"
        for side in range(min(height, width) + 1, _LARGEST_SUGGESTION):
            if self.fits((channels, max(height, side), max(width, side)), num_classes):
                return (
                    f"{given} is too small for the model '{self.model.name}': {cause}. "
                    f"Use at least {side}x{side} (for a scene: --set preprocess.window={side | 1}; "
                    f"for picture files: --set data.image_size={side}), or smaller kernels."
                )
        return (
            f"{given} does not suit the model '{self.model.name}': {cause}. Use other kernels or "
            "another front end; if it is a plugin, run capsule-zoo check frontend on it."
        )
