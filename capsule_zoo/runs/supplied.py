"""What a program gives to ``train`` that a config cannot hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.images import ImageData
from capsule_zoo.models.instances import name_module
from capsule_zoo.models.model import Model
from capsule_zoo.registry.config import MODEL_SECTIONS, Sections
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.training.loop import Callback
from capsule_zoo.training.step import OwnOptimizer


@dataclass(frozen=True)
class Supplied:
    """Data in memory, a module to train in place, an optimiser and callbacks; any may be absent."""

    data: Scene | ImageData | None = None
    model: nn.Module | None = None
    optimizer: OwnOptimizer | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise InputError("callbacks is a list of functions that take (row, model).")

    def describe(self) -> dict[str, Any]:
        """Return the config's record of it."""
        given = vars(self) | {"callbacks": self.callbacks or None}
        return {name: type(value).__name__ for name, value in given.items() if value is not None}

    def refuse_idle_options(self, given: Sections) -> None:
        """Refuse those of the user's options that a supplied object has settled."""
        settled = {}
        if self.model is not None:
            kinds = [k for k in MODEL_SECTIONS if k != "loss" or isinstance(self.model, Model)]
            settled = dict.fromkeys([*kinds, "backend"], "model")
            if "init" in given.get("train", {}):
                raise InputError(
                    "init= builds a run's model by its name. To go on from a run with your own "
                    "module, leave it out, and first call capsule_zoo.load(run, model=module)."
                )
        if self.optimizer is not None:
            settled |= dict.fromkeys(["learning_rate", "weight_decay"], "optimizer")
        for name in [*given, *given.get("train", {})]:
            if name in settled:
                raise InputError(
                    f"The {settled[name]} is built already, so the option '{name}' would change "
                    f"nothing. Leave it out, and set that on the {settled[name]} itself."
                )

    def list_defaults(self, model_name: str | None = None) -> Sections:
        """Return the sections that follow from it. A resumed run keeps its model's name."""
        rates: Sections = {} if self.optimizer is None else {"train": {"schedule": "constant"}}
        return rates | ({} if self.model is None else name_module(self.model, model_name))


NOTHING = Supplied()
