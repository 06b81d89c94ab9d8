"""A layer's votes, described by what they are made from, and the windows of a convolution."""

from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.kernels.normalisers import normalise


class Votes(NamedTuple):
    """Everything that the votes of one forward call follow from.

    A *row* is a sample, or in a convolution one position of a sample, in that order.

    Attributes:
        poses: ``(batch, types * cells, in_dim)``. A dense layer has one cell.
        weight: ``(children, parents, out_dim, in_dim)``, or ``(children, parents, side, side)`` for
            matrix poses. The children of a window are in the order (tap, type).
        shift: ``(children, parents, out_dim)``, added to the votes.
        windows: ``(positions, taps)``, the cell under each tap of the kernel at each position.
        across: Whether all the positions that see a child compete for it.
    """

    poses: Tensor
    weight: Tensor
    shift: Tensor | None = None
    windows: Tensor | None = None
    across: bool = False

    @property
    def dtype(self) -> torch.dtype:
        poses, weight = self.poses.dtype, self.weight.dtype
        return poses if poses is weight else torch.promote_types(poses, weight)

    @property
    def is_matrix(self) -> bool:
        return self.poses.shape[2] != self.weight.shape[3]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The rows, children, parents and ``out_dim``."""
        positions = 1 if self.windows is None else self.windows.shape[0]
        children, parents = self.weight.shape[:2]
        out_dim = self.poses.shape[2] if self.is_matrix else self.weight.shape[2]
        return self.poses.shape[0] * positions, children, parents, out_dim

    @property
    def product_shape(self) -> tuple[int, int, int, int]:
        """The shape of the weight that ``as_products`` gives."""
        _, children, parents, out_dim = self.sizes
        return children, parents, out_dim, self.poses.shape[2] + (self.shift is not None)

    @property
    def types(self) -> int:
        return self.weight.shape[0] // (1 if self.windows is None else self.windows.shape[1])

    def unfold(self, values: Tensor) -> Tensor:
        """From ``(batch, types * cells, n)`` to ``(rows, children, n)``."""
        if self.windows is None:
            return values
        by_cell = values.unflatten(1, (self.types, -1)).transpose(1, 2)
        under = by_cell.index_select(1, self.windows.flatten())
        return under.unflatten(1, self.windows.shape).flatten(2, 3).flatten(0, 1)

    def compute(self) -> Tensor:
        """Return the votes themselves, ``(rows, children, parents, out_dim)``."""
        votes = einsum(self.flat_weight(), self.unfold(self.poses), "i j d k, b i k -> b i j d")
        return votes if self.shift is None else votes + self.shift.to(votes.dtype)

    def flat_weight(self) -> Tensor:
        """Return the weights as transforms of flat poses, whatever their form."""
        if not self.is_matrix:
            return self.weight
        same_row = torch.eye(
            self.weight.shape[3], dtype=self.weight.dtype, device=self.weight.device
        )
        spread = rearrange(self.weight, "i j k c -> i j 1 c 1 k") * same_row[:, None, :, None]
        return rearrange(spread, "i j r c s k -> i j (r c) (s k)")

    def as_products(self) -> "Votes":
        """Return the same votes with flat transforms and no shift."""
        poses, weight = self.poses, self.flat_weight()
        if self.shift is not None:
            # A shift is the transform of one more pose entry that is always 1.
            poses = F.pad(poses, (0, 1), value=1.0)
            weight = torch.cat([weight, self.shift[..., None].to(weight.dtype)], dim=-1)
        return Votes(poses, weight, None, self.windows, self.across)

    def compete(self, logits: Tensor, leak: bool = False) -> Tensor:
        """Softmax over every parent that competes for a child. See ``capsule_zoo.Compete``."""
        normaliser = "leaky" if leak else "softmax"
        if not self.across or self.windows is None:
            return normalise(logits, normaliser)
        # That is each window's own softmax, times the window's share of the child.
        (positions, taps), cells = self.windows.shape, self.poses.shape[1] // self.types
        # No two windows see a cell through the same tap, so each (position, tap) has a slot of its
        # own among the (cell, tap). An empty slot's owner is one past the last.
        views = torch.arange(positions * taps, device=logits.device)
        slots = self.windows.flatten() * taps + views % taps
        owners = views.new_full((cells * taps,), positions * taps).scatter(0, slots, views)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        totals = rearrange(wide.logsumexp(dim=-1), "(b p) (k t) -> b (p k) t", p=positions, k=taps)
        # The last row stands for no window. It is finite for the sake of cells that none covers.
        totals = F.pad(totals, (0, 0, 0, 1), value=torch.finfo(wide.dtype).min)
        by_cell = totals.index_select(1, owners).unflatten(1, (cells, taps))
        shares = normalise(by_cell, normaliser, dim=2).flatten(1, 2).index_select(1, slots)
        shares = rearrange(shares, "b (p k) t -> (b p) (k t)", p=positions, k=taps)
        return (wide.softmax(dim=-1) * shares[..., None]).to(logits.dtype)
