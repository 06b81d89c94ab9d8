"""What dense and convolutional capsule layers share: a routing, and the choice of its backend."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules, Compete, Routed, Routing, RoutingShape
from capsule_zoo.functional import length
from capsule_zoo.kernels import Sweep, choose_backend, require_backend
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers.scaling import holds_values, keep_length
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import Component, Spec, as_section, resolve


@dataclass
class Recording:
    """What a layer did in its last call: ``passes`` holds each result of ``compete``."""

    passes: list[Tensor] = field(default_factory=list)
    inputs: Capsules | None = None
    votes: Tensor | None = None
    routed: Routed | None = None


class RoutedLayer(nn.Module):
    """A layer of capsules that a routing computes from the votes of the layer below."""

    weight: nn.Parameter
    backend_used = "reference"
    """Where the latest uncompiled call ran."""

    def __init__(
        self,
        shape: RoutingShape,
        routing: Spec | None,
        squash: Spec | None,
        backend: str,
        *,
        matrix: bool,
    ) -> None:
        super().__init__()
        for name, size in shape._asdict().items():
            if size < 1:
                raise InputError(f"{name} must be at least 1, but got {size}.")
        if matrix and not shape.in_dim == shape.out_dim == math.isqrt(shape.in_dim) ** 2:
            raise InputError(
                "Matrix poses are square and keep their size, as with 16 values for 4x4, but this "
                f"layer takes {shape.in_dim} values and gives {shape.out_dim}. Use 16 for both."
            )
        require_backend(backend, torch.device("meta"))
        chosen = resolve("routing", routing, default=default_name("routing"))
        chosen_squash = squash_for(chosen, squash)
        module = chosen_squash.build(shape.out_dim) if chosen_squash else nn.Identity()
        self.routing: Routing = chosen.build(shape, module)
        self.shape = shape
        self.backend = backend
        self.bounded: bool = chosen_squash is None or chosen_squash.cls.bounded
        """Whether the activations lie in [0, 1] and can serve as class scores."""
        self.matrix = matrix
        self.fusable, self.routing_name = has_fast_path(chosen.cls), chosen.name
        self._recording: Recording | None = None
        if not self.fusable and backend not in ("auto", "reference"):
            raise InputError(
                f"The routing '{chosen.name}' needs the stored votes, as it has no route() of its "
                f"own, so it cannot run on the '{backend}' backend. Use 'auto' or 'reference'."
            )

    def _new_weight(self, children: int, *, rescale: bool, overlap: int = 1) -> nn.Parameter:
        _, in_dim, parents, out_dim = self.shape
        transform = (math.isqrt(in_dim),) * 2 if self.matrix else (out_dim, in_dim)
        weight = nn.Parameter(torch.empty(children, parents, *transform))
        with torch.no_grad():
            self.routing.init_weight(weight)
            if rescale and holds_values(weight):
                keep_length(weight, self.routing, overlap)
        return weight

    @contextmanager
    def recording(self) -> Iterator[Recording]:
        """Route on stored votes inside this block, and keep what each pass did."""
        self._recording = Recording()
        try:
            yield self._recording
        finally:
            self._recording = None

    def _route(self, votes: Votes, inputs: Capsules) -> Routed:
        """``inputs`` are the children as the routing sees them: a row of votes for each."""
        is_fused = self.fusable and self._recording is None
        backend = choose_backend(self.backend, votes) if is_fused else "reference"
        if not torch.compiler.is_compiling() and self.backend_used != backend:
            self.backend_used = backend
        if backend == "reference":
            return self._route_votes(votes.compute(), inputs, votes.compete)
        routed: Routed = self.routing.route(Sweep.over(votes, backend), inputs)  # type: ignore[operator]
        if routed.pose.dtype is votes.dtype:
            return routed
        # Moments come in float32, also to a layer in half precision.
        pose, activation = routed.pose.to(votes.dtype), routed.activation.to(votes.dtype)
        logits = None if routed.logits is None else routed.logits.to(votes.dtype)
        return replace(routed, pose=pose, activation=activation, logits=logits)

    def _route_votes(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        record = self._recording
        if record is None:
            return self.routing(votes, inputs, compete)

        def recorded(logits: Tensor, leak: bool = False) -> Tensor:
            record.passes.append(compete(logits, leak))
            return record.passes[-1]

        record.passes, record.inputs, record.votes = [], inputs, votes
        record.routed = routed = self.routing(votes, inputs, recorded)
        return routed

    def extra_repr(self) -> str:
        return "{}x{} -> {}x{}".format(*self.shape) + f", backend={self.backend}"


class _BarePoses(Capsules):
    """Poses whose lengths are worked out only if they are read, which few routings do."""

    def __getattr__(self, name: str) -> Tensor:
        if name != "activation":
            raise AttributeError(name)
        return length(self.pose).to(self.pose.dtype)


def as_capsules(inputs: Tensor | Capsules) -> Capsules:
    """Give bare poses their lengths as activations, and those with five axes their grid."""
    if isinstance(inputs, Capsules):
        return inputs
    grid = None
    if inputs.ndim == 5:
        inputs, grid = inputs.flatten(1, 3), (inputs.shape[2], inputs.shape[3])
    if torch.compiler.is_compiling():  # the compiler drops unread lengths itself
        return Capsules(inputs, length(inputs).to(inputs.dtype), grid=grid)
    bare = object.__new__(_BarePoses)
    bare.pose, bare.grid = inputs, grid
    return bare


def squash_for(routing: Component, squash: Spec | None) -> Component | None:
    """Return the squash that was named or the routing's own; None if the routing uses none."""
    if routing.cls.default_squash is not None:
        default, provider = routing.cls.default_squash, routing.entry.provider
        return resolve("squash", squash, default=default, prefer=provider)
    if as_section("squash", squash):
        raise InputError(
            f"The routing '{routing.name}' uses no squash, so naming one would change nothing. "
            f"Leave the squash out, or use a routing with one, such as '{default_name('routing')}'."
        )
    return None


def has_fast_path(routing: type) -> bool:
    """Whether ``route`` exists and belongs to this ``forward``.

    A subclass that overrides only ``forward`` must not silently run its parent's ``route``.
    """
    owner = next(base for base in routing.__mro__ if vars(base).keys() & {"route", "forward"})
    return vars(owner).get("route") is not None
