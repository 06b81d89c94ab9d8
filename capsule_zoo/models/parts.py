"""The components that a model is assembled from, chosen together so that they fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo.contracts import Frontend, InputShape, Routing
from capsule_zoo.layers.routed import squash_for
from capsule_zoo.registry import SLOTS, default_name
from capsule_zoo.registry.components import Component, Spec, as_section, resolve


@dataclass(frozen=True)
class Parts:
    """The chosen components by kind, as a model's constructor receives them."""

    components: Mapping[str, Component]
    backend: str = "auto"

    def __getitem__(self, kind: str) -> Component:
        return self.components[kind]

    @property
    def layer_options(self) -> dict[str, Any]:
        """The arguments of a model's capsule layer. A stack is rescaled later, as a whole."""
        squash = self.components.get("squash")
        routing = self["routing"]
        return {"routing": routing, "squash": squash, "backend": self.backend, "rescale": False}

    @property
    def primary_squash(self) -> Component:
        """The squash for primary capsules, which need one even if the routing does not."""
        return resolve("squash", self.components.get("squash"), default=default_name("squash"))

    def build_frontend(self, input_shape: InputShape) -> tuple[Frontend, InputShape]:
        """Return the front end and the shape of the feature map that it gives."""
        frontend: Frontend = self["frontend"].build(input_shape)
        name = self["frontend"].name
        try:
            with torch.no_grad():
                features = frontend.eval()(torch.zeros(1, *input_shape))
        except RuntimeError as error:
            raise TooSmallError(f"the front end '{name}' fails on it ({error})") from error
        if features.ndim != 4:
            raise InputError(
                f"The front end '{name}' must return (batch, channels, height, width), but gave "
                f"{tuple(features.shape)}. Run: capsule-zoo check frontend {name}"
            )
        channels, height, width = features.shape[1:]
        return frontend.train(), (channels, height, width)


def choose_parts(
    model: Component, wanted: Mapping[str, Spec | None], *, backend: str, data_kind: str
) -> Parts:
    """Fill a model's slots: the user's choice, else what the routing needs, else the model's."""
    defaults = dict(model.cls.defaults)
    if "routing" in defaults:
        defaults.setdefault("squash", Routing.default_squash)
    for kind in SLOTS:
        if kind not in defaults and as_section(kind, wanted.get(kind)):
            raise InputError(f"The model '{model.name}' has no {kind} to swap. Leave it out.")

    def choose(kind: str, default: Spec | None = None, owner: Component = model) -> Component:
        return resolve(
            kind,
            wanted.get(kind),
            default=default or defaults[kind],
            prefer=owner.entry.provider,
            presets=model.cls.presets.get(kind),
            data_kind=data_kind,
        )

    chosen = {kind: choose(kind) for kind in ("frontend", "routing", "decoder") if kind in defaults}
    routing = chosen.get("routing")
    if routing is not None:
        if routing.cls.default_squash == Routing.default_squash:
            chosen["squash"] = choose("squash")
        elif squash := squash_for(routing, wanted.get("squash")):
            chosen["squash"] = squash
    owner = routing if routing and routing.cls.default_loss else model
    loss = chosen["loss"] = choose("loss", getattr(owner.cls, "default_loss", None), owner)
    squash = chosen.get("squash")
    if squash is not None and loss.cls.needs_lengths and not squash.cls.bounded:
        raise InputError(
            f"The loss '{loss.name}' needs capsule lengths that vary between 0 and 1, which the "
            f"squash '{squash.name}' does not give. Use --loss {default_name('loss')}, or "
            f"--squash {default_name('squash')}."
        )
    return Parts({kind: chosen[kind] for kind in SLOTS if kind in chosen}, backend)
