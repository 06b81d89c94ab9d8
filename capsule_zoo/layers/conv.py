"""The convolutional capsule layer."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo.contracts import Capsules, RoutingShape
from capsule_zoo.layers.routed import RoutedLayer, as_capsules, compete_locally
from capsule_zoo.layers.windows import Windows
from capsule_zoo.registry.components import Spec

# Votes stored at once in inference on a CPU. Within the cache, routing is several times faster.
_VOTES_AT_ONCE = 1 << 20


class ConvCapsules(RoutedLayer):
    """At each position, the capsules in a window vote through transforms that all positions share.

    It takes Capsules with a ``grid``, as primary capsules and this layer give, or poses shaped
    ``(batch, in_types, rows, cols, in_dim)``. It returns ``out_types * rows * cols`` Capsules.
    ``weight`` has one row per child of a window, in the order (row, col, type).

    ``padding`` adds capsules of zero pose and activation. The rest is as in ``DenseCapsules``.
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: int = 3,
        stride: int = 1,
        padding: int = 0,
        routing: Spec | None = None,
        squash: Spec | None = None,
        backend: str = "auto",
        *,
        matrix: bool = False,
    ) -> None:
        if min(in_types, kernel_size, stride) < 1 or not 0 <= padding < kernel_size:
            raise InputError(
                "in_types, kernel_size and stride must be at least 1, and padding from 0 to below "
                f"the kernel size, but got {in_types}, {kernel_size}, {stride} and {padding}."
            )
        shape = RoutingShape(kernel_size**2 * in_types, in_dim, out_types, out_dim)
        super().__init__(shape, routing, squash, backend, matrix=matrix)
        self.in_types, self.kernel_size = in_types, kernel_size
        self.stride, self.padding = stride, padding
        self.weight = self._new_weight(shape.in_capsules)
        if self.routing.competition == "positions":
            self._store_votes("its parents compete across positions")

    def output_grid(self, rows: int, cols: int) -> tuple[int, int]:
        """Return the rows and columns of parents that a grid of children of this size gives."""
        spare = 2 * self.padding - self.kernel_size
        if min(rows, cols) + spare < 0:
            side = self.kernel_size
            raise TooSmallError(f"a {side}x{side} capsule convolution meets a {rows}x{cols} grid")
        return (rows + spare) // self.stride + 1, (cols + spare) // self.stride + 1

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
        parents = self.output_grid(*grid)
        windows = Windows(grid, self.kernel_size, self.stride, self.padding, children.pose.device)
        step = self._samples_at_once(children, windows.count)
        if step is None:
            return Capsules(
                *self._route_windows(children.pose, children.activation, windows), parents
            )
        pieces = zip(children.pose.split(step), children.activation.split(step), strict=True)
        routed = [self._route_windows(pose, activation, windows) for pose, activation in pieces]
        poses, activations, logits = zip(*routed, strict=True)
        all_logits = None if logits[0] is None else torch.cat(logits)
        return Capsules(torch.cat(poses), torch.cat(activations), all_logits, parents)

    def _route_windows(
        self, pose: Tensor, activation: Tensor, windows: Windows
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        seen = Capsules(windows.cut(pose), windows.cut(activation[..., None])[..., 0])
        across = self.routing.competition == "positions"
        routed = self._route(seen, self.weight, windows.compete if across else compete_locally)

        def by_type(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, windows.count)).transpose(1, 2).flatten(1, 2)

        logits = None if routed.logits is None else by_type(routed.logits)
        return by_type(routed.pose), by_type(routed.activation), logits

    def _samples_at_once(self, children: Capsules, positions: int) -> int | None:
        """Return how to divide the batch, or None where it must or may as well stay whole."""
        if self.training or torch.is_grad_enabled() or self._recording is not None:
            return None
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not children.pose.is_cpu:
            return None
        if self.fusable and self.backend != "reference":
            return None
        in_capsules, _, out_capsules, out_dim = self.shape
        return max(1, _VOTES_AT_ONCE // (positions * in_capsules * out_capsules * out_dim))

    def extra_repr(self) -> str:
        window = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
        return f"{super().extra_repr()}, {window}"
