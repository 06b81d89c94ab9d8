"""Where the windows of a capsule convolution lie."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError, TooSmallError

Sizes = int | tuple[int, int]
Padding = Sizes | Literal["same", "valid"]


class Axis(NamedTuple):
    """The kernel along the rows, or along the columns."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def count_positions(self, size: int) -> int:
        reach = self.dilation * (self.taps - 1) + 1
        return (self.before + size + self.after - reach) // self.stride + 1

    def find_cells(self, size: int, device: torch.device) -> Tensor:
        """Return ``(positions, taps)`` places on the padded axis."""
        starts = self.stride * torch.arange(self.count_positions(size), device=device)
        return starts[:, None] + self.dilation * torch.arange(self.taps, device=device)


class Windows:
    """A kernel's size, stride, padding and dilation, read as ``nn.Conv2d`` reads them."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
    ) -> None:
        named = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        kernel, strides, dilations = (_as_pair(name, value, 1) for name, value in named.items())
        if padding == "same":
            if strides != (1, 1):
                raise InputError(f"padding='same' needs a stride of 1, but got {stride}.")
            spare = [gap * (taps - 1) for taps, gap in zip(kernel, dilations, strict=True)]
            sides = [(total // 2, total - total // 2) for total in spare]
        else:
            widths = _as_pair("padding", 0 if padding == "valid" else padding, 0)
            sides = [(width, width) for width in widths]
        self.down, self.across = (
            Axis(kernel[n], strides[n], dilations[n], *sides[n]) for n in range(2)
        )
        self.taps = kernel[0] * kernel[1]

    def output_grid(self, rows: int, cols: int) -> tuple[int, int]:
        grid = self.down.count_positions(rows), self.across.count_positions(cols)
        if min(grid) < 1:
            tall, wide = (axis.dilation * (axis.taps - 1) + 1 for axis in (self.down, self.across))
            raise TooSmallError(f"a {tall}x{wide} capsule convolution meets a {rows}x{cols} grid")
        return grid

    def pad(self, values: Tensor, grid: tuple[int, int]) -> Tensor:
        """Surround each type's grid in ``(batch, types * rows * cols, n)`` with zeros."""
        widths = self.across.before, self.across.after, self.down.before, self.down.after
        if not any(widths):
            return values
        return F.pad(values.unflatten(1, (-1, *grid)), (0, 0, *widths)).flatten(1, 3)

    def find_cells(self, grid: tuple[int, int], device: torch.device) -> Tensor:
        """Return ``(positions, taps)``: the cell of the padded grid under each tap."""
        rows, cols = self.down.find_cells(grid[0], device), self.across.find_cells(grid[1], device)
        width = self.across.before + grid[1] + self.across.after
        return (width * rows[:, None, :, None] + cols[None, :, None, :]).reshape(-1, self.taps)


def _as_pair(name: str, value: object, least: int) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2 or not all(hasattr(n, "__index__") and n >= least for n in pair):
        words = ", or 'same' or 'valid'" if name == "padding" else ""
        raise InputError(
            f"{name} must be one or two whole numbers of at least {least}{words}, not {value!r}."
        )
    return int(pair[0]), int(pair[1])
