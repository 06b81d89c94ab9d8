"""The windows of a capsule convolution, and the competition between those that overlap."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.functional import normalise, widened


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
