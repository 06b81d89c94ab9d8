"""The layer that turns a feature map into capsules."""

from typing import Literal

import numpy as np
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo.contracts import Capsules
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import squash_and_measure
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import Spec, resolve


class PrimaryCapsules(nn.Module):
    """A convolution whose channels at one position form ``types`` capsules of ``dim``.

    Args:
        squash: A name, a mapping with options, or a class.
        activation: "length" takes the squashed pose's length. "sigmoid" gives each type a channel
            of its own for it, as matrix capsules do.
        padding: Like ``kernel_size``, ``stride``, ``dilation`` and ``groups``: as in ``nn.Conv2d``.
    """

    def __init__(
        self,
        in_channels: int,
        types: int = 32,
        dim: int = 8,
        kernel_size: int | tuple[int, int] = 9,
        stride: int | tuple[int, int] = 2,
        padding: int | tuple[int, int] | Literal["same", "valid"] = 0,
        dilation: int | tuple[int, int] = 1,
        *,
        squash: Spec | None = None,
        activation: Literal["length", "sigmoid"] = "length",
        groups: int = 1,
    ) -> None:
        super().__init__()
        if np.hstack([types, dim, kernel_size, stride, dilation]).min() < 1:
            raise InputError(
                "The types, dim, kernel size, stride and dilation of primary capsules must be at "
                f"least 1, but got {types}, {dim}, {kernel_size}, {stride} and {dilation}."
            )
        if not isinstance(padding, str) and np.min(padding) < 0:
            raise InputError(f"padding must be at least 0, but got {padding}.")
        if activation not in ("length", "sigmoid"):
            raise InputError(f"activation must be 'length' or 'sigmoid', but got {activation!r}.")
        self.types, self.dim, self.activation = types, dim, activation
        channels = types * (dim + (activation == "sigmoid"))
        self.conv = FastConv2d(
            in_channels, channels, kernel_size, stride, padding, dilation, groups
        )
        self.squash = resolve("squash", squash, default=default_name("squash")).build(dim)

    def output_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of capsules that a feature map of this size gives."""
        conv = self.conv
        if conv.padding == "same":
            return height, width
        tall, wide = (d * (k - 1) + 1 for k, d in zip(conv.kernel_size, conv.dilation, strict=True))
        above, beside = (0, 0) if isinstance(conv.padding, str) else conv.padding
        spare_rows, spare_cols = height + 2 * above - tall, width + 2 * beside - wide
        if min(spare_rows, spare_cols) < 0:
            raise TooSmallError(
                f"the primary capsules' {tall}x{wide} kernel meets a {height}x{width} feature map"
            )
        return spare_rows // conv.stride[0] + 1, spare_cols // conv.stride[1] + 1

    def forward(self, features: Tensor) -> Capsules:
        """Return ``(batch, types * rows * cols, dim)`` capsules."""
        return self._cut_capsules(self.conv(features))

    def everywhere(self, features: Tensor) -> Capsules:
        """Return the capsules at every position, as if unpadded and with a stride of 1."""
        conv = self.conv
        maps = F.conv2d(features, conv.weight, conv.bias, 1, 0, conv.dilation, conv.groups)
        return self._cut_capsules(maps)

    def _cut_capsules(self, maps: Tensor) -> Capsules:
        grid = (maps.shape[2], maps.shape[3])
        raw = rearrange(maps, "b (t d) h w -> b (t h w) d", t=self.types)
        if self.activation == "sigmoid":
            return Capsules(self.squash(raw[..., :-1]), raw[..., -1].sigmoid(), grid=grid)
        return Capsules(*squash_and_measure(self.squash, raw), grid=grid)
