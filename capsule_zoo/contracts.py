"""What the parts of a network exchange, and what each kind of part must do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn
from torch.export import register_dataclass

from capsule_zoo.functional import length
from capsule_zoo.kernels.curves import Curved
from capsule_zoo.registry import default_name

InputShape = tuple[int, int, int]
"""Channels, height and width."""

_Class = TypeVar("_Class", bound=type[Any])


def _gatherable(cls: _Class) -> _Class:
    """Let ``nn.DataParallel`` merge instances, as ``cls(map(merge, zip(*instances)))``.

    It merges only tensors, so a grid travels as the shape of an empty one.
    """
    names, fill = [each.name for each in fields(cls)], cls.__init__

    def list_values(self: Any) -> Iterator[Any]:
        for name in names:
            value = getattr(self, name)
            yield self.pose.new_empty(0, *value) if name == "grid" and value else value

    @wraps(fill)
    def construct(self: Any, *values: Any, **named: Any) -> None:
        if len(values) == 1 and isinstance(values[0], map):
            named = dict(zip(names, values[0], strict=True))
            if named.get("grid") is not None:
                named["grid"] = tuple(named["grid"].shape[1:])
            fill(self, **named)
        else:
            fill(self, *values, **named)

    cls.__iter__, cls.__init__ = list_values, construct
    return cls


@_gatherable
@dataclass
class Capsules:
    """A layer's capsules.

    Attributes:
        pose: ``(batch, capsules, dim)``.
        activation: ``(batch, capsules)``: how surely each entity is present.
        logits: Like ``activation``, on the real line, where the routing has them.
        grid: ``(rows, cols)`` if the capsules lie on a grid, in the order (type, row, col).
        loss: ``(batch,)``: the sum of the routings' loss terms, in this layer and those below.
        figures: By name, ``(batch,)``: what those routings want logged.
    """

    pose: Tensor
    activation: Tensor
    logits: Tensor | None = None
    grid: tuple[int, int] | None = None
    loss: Tensor | None = None
    figures: dict[str, Tensor] | None = None


@dataclass
class Routed:
    """What a routing returns.

    Attributes:
        pose: ``(batch, parent, out_dim)``.
        activation: ``(batch, parent)``.
        couplings: ``(batch, child, parent)``, those that made ``pose``; None from the sweep.
        logits: Like ``activation``, on the real line, if the method defines them.
        loss: A term for the trainer to add to the loss, already weighted. A scalar, or a tensor
            with the batch on its first axis, of which the mean counts.
        figures: By name, tensors like ``loss``. The trainer logs each one's mean over the epoch.
    """

    pose: Tensor
    activation: Tensor
    couplings: Tensor | None = None
    logits: Tensor | None = None
    loss: Tensor | None = None
    figures: dict[str, Tensor] | None = None

    @classmethod
    def from_pose(
        cls,
        pose: Tensor,
        couplings: Tensor | None = None,
        *,
        loss: Tensor | None = None,
        figures: dict[str, Tensor] | None = None,
    ) -> "Routed":
        """Return parents whose activations are their lengths."""
        return cls(pose, length(pose).to(pose.dtype), couplings, loss=loss, figures=figures)


@_gatherable
@dataclass
class Output:
    """What a model returns. A field is None if the model has no such thing.

    Attributes:
        scores: ``(batch, classes)`` in [0, 1], by ascending class id.
        poses: ``(batch, classes, dim)``.
        reconstruction: Shaped as the network's input. In training with ``(batch, objects)``
            labels there is one per object, on a second axis.
        logits: Like ``scores``, on the real line.
        loss: ``(batch,)``: the routings' loss terms. The trainer adds their mean to the loss.
        figures: By name, ``(batch,)``: what the trainer logs.
    """

    scores: Tensor
    poses: Tensor | None = None
    reconstruction: Tensor | None = None
    logits: Tensor | None = None
    loss: Tensor | None = None
    figures: dict[str, Tensor] | None = None


for _exchanged in (Capsules, Routed, Output):
    register_dataclass(_exchanged, serialized_type_name=f"capsule_zoo.{_exchanged.__name__}")


class RoutingShape(NamedTuple):
    """The sizes of the layer that a routing serves."""

    in_capsules: int
    in_dim: int
    out_capsules: int
    out_dim: int


class Compete(Protocol):
    """Softmax of ``(batch, child, parent)`` logits over the parents that compete for each child."""

    def __call__(self, logits: Tensor, leak: bool = False) -> Tensor:
        """With ``leak``, a further logit fixed at zero takes a share that no parent receives."""


class Squash(Curved):
    """The non-linearity of a capsule: ``(..., dim)`` to ``(..., dim)``, each capsule on its own.

    Attributes:
        bounded: Whether lengths vary within [0, 1), and so can serve as class scores.
        curve: A ``functional.Curve``, which a squash may declare in place of ``forward``. It then
            runs inside the kernels.
    """

    bounded: ClassVar[bool] = True

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim


class Routing(nn.Module):
    """Turns the children's votes into their parents' poses and activations.

    A subclass may also define ``route(sweep, inputs) -> Routed``: the same result as ``forward``,
    written with the sweep in place of the votes. It then runs on the fused kernels.

    Attributes:
        default_squash: The squash to use unless one is named; None if the routing uses none.
        default_loss: The loss that it needs, or None to leave that to the model.
        competition: In a convolutional layer, whether the parents of one ``"window"`` compete for
            a child, or those at all the ``"positions"`` that see it.
    """

    default_squash: ClassVar[str | None] = default_name("squash")
    default_loss: ClassVar[str | Mapping[str, Any] | None] = None
    competition: ClassVar[Literal["window", "positions"]] = "window"

    def __init__(self, shape: RoutingShape, squash: nn.Module) -> None:
        super().__init__()
        self.shape = RoutingShape(*shape)
        self.squash = squash

    def init_weight(self, weight: Tensor) -> None:
        """Fill the layer's transforms in place. Gradients are off during the call."""
        # A uniform pass over unrelated unit children then gives a parent of length about 0.2,
        # which neither saturates the squash nor vanishes in it. On MNIST this is 0.015.
        children, _, parents, out_dim = self.shape
        weight.normal_(std=min(0.2 * parents / (children * out_dim) ** 0.5, 0.5))

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        """Route ``(batch, child, parent, out_dim)`` votes, given the children that cast them."""
        raise NotImplementedError("A routing must define forward(votes, inputs, compete).")


class Frontend(nn.Module):
    """Maps ``(batch, channels, height, width)`` to a feature map with the same four axes.

    Attributes:
        slidable: Whether, in evaluation, a larger input gives exactly the features of each of
            its windows: stride 1, no spatial padding, no statistics over space. A model can then
            classify a whole tile at once.
        restore_options: Options to build with when saved weights are about to be loaded, such
            as not to download pretrained ones.
    """

    slidable: bool = False
    restore_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, input_shape: InputShape) -> None:
        super().__init__()
        self.input_shape = input_shape

    def forward(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError("A front end must define forward(inputs).")


class Decoder(nn.Module):
    """Rebuilds the input from ``(batch, classes, dim)`` poses, all but one of them zeroed.

    Attributes:
        scene_options: Defaults for patches of a scene, whose features do not lie in [0, 1].
    """

    scene_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, num_classes: int, dim: int, output_shape: InputShape) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.dim = dim
        self.output_shape = output_shape

    def forward(self, poses: Tensor) -> Tensor | None:
        raise NotImplementedError("A decoder must define forward(poses).")


class Loss(nn.Module):
    """The classification loss, averaged over the batch. The trainer adds the reconstruction's.

    Attributes:
        needs_lengths: Whether it reads the scores as independent presences, like capsule lengths.
            Such a loss is refused where lengths are unbounded or constant.
    """

    needs_lengths: ClassVar[bool] = False

    def forward(self, output: Output, targets: Tensor, progress: float) -> Tensor:
        """Return a scalar.

        ``targets`` holds class indices, ``(batch,)`` or ``(batch, objects)``, and ``progress``
        runs from 0 to 1 over the training. ``functional.class_mask`` reads both forms, and also
        the one-hot, multi-hot and soft rows that a user's own loop may pass.
        """
        raise NotImplementedError("A loss must define forward(output, targets, progress).")
