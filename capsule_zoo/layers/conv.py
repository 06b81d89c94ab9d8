"""The convolutional capsule layer."""

import math

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules, RoutingShape
from capsule_zoo.kernels import choose_backend
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers.routed import RoutedLayer, as_capsules
from capsule_zoo.layers.terms import carry_terms, join_capsules, take_terms
from capsule_zoo.layers.windows import Padding, Sizes, Windows
from capsule_zoo.registry.components import Spec

# Votes stored at once in inference on a CPU. Within the cache, routing is several times faster.
_VOTES_AT_ONCE = 1 << 20
# The kernels store no votes, but a coupling for each.
_COUPLINGS_AT_ONCE = 1 << 22


class _WindowChildren(Capsules):
    """The children of each window, which are cut out only if they are read."""

    _votes: Votes
    _activation: Tensor

    @classmethod
    def of(cls, votes: Votes, activation: Tensor) -> Capsules:
        children = object.__new__(cls)
        children._votes, children._activation = votes, activation
        return children

    def __getattr__(self, name: str) -> Tensor:
        if name == "pose":
            self.pose = self._votes.unfold(self._votes.poses)
        elif name == "activation":
            self.activation = self._votes.unfold(self._activation)[..., 0]
        else:
            raise AttributeError(name)
        return vars(self)[name]


class ConvCapsules(RoutedLayer):
    """At each position, the capsules in a window vote through transforms that all positions share.

    It takes Capsules with a ``grid``, as primary capsules and this layer give, or poses shaped
    ``(batch, in_types, rows, cols, in_dim)``. It returns ``out_types * rows * cols`` Capsules.
    ``weight`` has one row per child of a window, in the order (row, col, type).

    ``kernel_size``, ``stride``, ``padding`` and ``dilation`` are as in ``nn.Conv2d``. Padding adds
    capsules of zero pose and activation. The rest is as in ``DenseCapsules``.
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Padding = 0,
        routing: Spec | None = None,
        squash: Spec | None = None,
        backend: str = "auto",
        *,
        dilation: Sizes = 1,
        matrix: bool = False,
        rescale: bool = True,
    ) -> None:
        if in_types < 1:
            raise InputError(f"in_types must be at least 1, but got {in_types}.")
        windows = Windows(kernel_size, stride, padding, dilation)
        shape = RoutingShape(windows.taps * in_types, in_dim, out_types, out_dim)
        super().__init__(shape, routing, squash, backend, matrix=matrix)
        self.in_types, self.kernel_size, self.windows = in_types, kernel_size, windows
        self.stride, self.padding, self.dilation = stride, padding, dilation
        overlap = 1
        if self.routing.competition == "positions":
            steps = stride**2 if isinstance(stride, int) else math.prod(stride)
            overlap = max(1, windows.taps // steps)
        self.weight = self._new_weight(shape.in_capsules, rescale=rescale, overlap=overlap)

    def output_grid(self, rows: int, cols: int) -> tuple[int, int]:
        """Return the rows and columns of parents that a grid of children of this size gives."""
        return self.windows.output_grid(rows, cols)

    def forward(self, inputs: Tensor | Capsules) -> Capsules:
        """Route a grid of children to a grid of parents."""
        children, types, dim = as_capsules(inputs), self.in_types, self.shape.in_dim
        grid, shape = children.grid, tuple(children.pose.shape)
        if grid is None or shape[1:] != (types * grid[0] * grid[1], dim):
            raise InputError(
                f"This layer takes poses shaped (batch, {types}, rows, cols, {dim}), or Capsules "
                f"of {types} * rows * cols poses with their grid, but got {shape} and "
                f"{'no grid' if grid is None else f'a grid of {grid}'}."
            )
        rows, cols = self.output_grid(*grid)
        step = self._samples_at_once(children, rows * cols)
        if step is None or step >= shape[0]:
            whole = self._route_windows(children.pose, children.activation, grid)
            return carry_terms(children, whole)
        pieces = zip(children.pose.split(step), children.activation.split(step), strict=True)
        routed = [self._route_windows(pose, activation, grid) for pose, activation in pieces]
        return carry_terms(children, join_capsules(routed))

    def _route_windows(self, pose: Tensor, activation: Tensor, grid: tuple[int, int]) -> Capsules:
        cells = self.windows.find_cells(grid, pose.device)
        across = self.routing.competition == "positions"
        votes = Votes(self.windows.pad(pose, grid), self.weight, None, cells, across)
        present = self.windows.pad(activation[..., None], grid)
        if torch.compiler.is_compiling() or self._recording is not None:
            seen = Capsules(votes.unfold(votes.poses), votes.unfold(present)[..., 0])
        else:
            seen = _WindowChildren.of(votes, present)
        routed = self._route(votes, seen)

        def by_type(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, cells.shape[0])).transpose(1, 2).flatten(1, 2)

        logits = None if routed.logits is None else by_type(routed.logits)
        poses, activations = by_type(routed.pose), by_type(routed.activation)
        return take_terms(routed, Capsules(poses, activations, logits, self.output_grid(*grid)))

    def _samples_at_once(self, children: Capsules, positions: int) -> int | None:
        """Return how to divide the batch, or None where it must or may as well stay whole."""
        if self.training or torch.is_grad_enabled() or self._recording is not None:
            return None
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not children.pose.is_cpu:
            return None
        in_capsules, _, out_capsules, out_dim = self.shape
        couplings = positions * in_capsules * out_capsules
        votes = Votes(children.pose, self.weight)
        if self.fusable and choose_backend(self.backend, votes) == "native":
            return max(1, _COUPLINGS_AT_ONCE // couplings)
        return max(1, _VOTES_AT_ONCE // (couplings * out_dim))

    def extra_repr(self) -> str:
        window = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
        spread = "" if self.dilation == 1 else f", dilation={self.dilation}"
        return f"{super().extra_repr()}, {window}{spread}"
