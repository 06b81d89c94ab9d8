"""The convolutional capsule layer, and the competition between its overlapping windows."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo.contracts import Capsules, RoutingShape
from capsule_zoo.functional import normalise, widened
from capsule_zoo.layers.routed import RoutedLayer, as_capsules, compete_locally
from capsule_zoo.layers.terms import carry_terms, join_capsules, take_terms
from capsule_zoo.registry.components import Spec

# Votes stored at once in inference on a CPU. Within the cache, routing is several times faster.
_VOTES_AT_ONCE = 1 << 20


class Windows:
    """Which cell of a padded grid lies under each tap of the kernel, at each position."""

    def __init__(
        self, grid: tuple[int, int], kernel: int, stride: int, padding: int, device: torch.device
    ) -> None:
        def under(size: int) -> Tensor:
            starts = torch.arange(0, size - kernel + 1, stride, device=device)
            return starts[:, None] + torch.arange(kernel, device=device)

        height, width = grid[0] + 2 * padding, grid[1] + 2 * padding
        cells = width * under(height)[:, None, :, None] + under(width)[None, :, None, :]
        self.count, self._taps = cells.shape[0] * cells.shape[1], kernel**2
        self._cells, self._size = cells.flatten(), height * width
        self._grid, self._padding = grid, padding
        # No two windows see a cell through the same tap, so each (position, tap) has a slot of its
        # own among the (cell, tap). An empty slot's owner is one past the last.
        owners = torch.arange(self.count * self._taps, device=device)
        self._slots = self._cells * self._taps + owners % self._taps
        nobody = owners.new_full((self._size * self._taps,), self.count * self._taps)
        self._owners = nobody.scatter(0, self._slots, owners)

    def cut(self, values: Tensor) -> Tensor:
        """From ``(batch, types * rows * cols, n)`` to ``(batch * positions, taps * types, n)``."""
        rows, cols = self._grid
        cells = rearrange(values, "b (t h w) n -> b h w t n", h=rows, w=cols)
        cells = F.pad(cells, (0, 0, 0, 0, *[self._padding] * 4)).flatten(1, 2)
        under = cells.index_select(1, self._cells)
        return rearrange(under, "b (p k) t n -> (b p) (k t) n", k=self._taps)

    def compete(self, logits: Tensor, leak: bool = False) -> Tensor:
        """Softmax over every parent, at every position, that sees the same child.

        That is each window's own softmax, times the window's share of the child.
        """
        wide, sizes = widened(logits), {"p": self.count, "k": self._taps}
        totals = rearrange(wide.logsumexp(dim=-1), "(b p) (k t) -> b (p k) t", **sizes)
        # The last row stands for no window. It is finite for the sake of cells that none covers.
        totals = F.pad(totals, (0, 0, 0, 1), value=torch.finfo(wide.dtype).min)
        by_cell = totals.index_select(1, self._owners).unflatten(1, (self._size, self._taps))
        shares = normalise(by_cell, "leaky" if leak else "softmax", dim=2).flatten(1, 2)
        shares = rearrange(shares.index_select(1, self._slots), "b (p k) t -> (b p) (k t)", **sizes)
        return (wide.softmax(dim=-1) * shares[..., None]).to(logits.dtype)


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
            whole = self._route_windows(children.pose, children.activation, windows, parents)
            return carry_terms(children, whole)
        pieces = zip(children.pose.split(step), children.activation.split(step), strict=True)
        routed = [
            self._route_windows(pose, activation, windows, parents) for pose, activation in pieces
        ]
        return carry_terms(children, join_capsules(routed))

    def _route_windows(
        self, pose: Tensor, activation: Tensor, windows: Windows, grid: tuple[int, int]
    ) -> Capsules:
        seen = Capsules(windows.cut(pose), windows.cut(activation[..., None])[..., 0])
        across = self.routing.competition == "positions"
        routed = self._route(seen, self.weight, windows.compete if across else compete_locally)

        def by_type(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, windows.count)).transpose(1, 2).flatten(1, 2)

        logits = None if routed.logits is None else by_type(routed.logits)
        parents = Capsules(by_type(routed.pose), by_type(routed.activation), logits, grid)
        return take_terms(routed, parents)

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
