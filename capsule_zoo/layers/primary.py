"""The layer that turns a feature map into capsules."""

from typing import Literal

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import squash_and_measure
from capsule_zoo.layers.windows import Padding, Sizes, Windows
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
        kernel_size: Sizes = 9,
        stride: Sizes = 2,
        padding: Padding = 0,
        dilation: Sizes = 1,
        *,
        squash: Spec | None = None,
        activation: Literal["length", "sigmoid"] = "length",
        groups: int = 1,
    ) -> None:
        super().__init__()
        if min(types, dim) < 1:
            raise InputError(
                f"The types and dim of primary capsules must be at least 1, not {types} and {dim}."
            )
        self.windows = Windows(kernel_size, stride, padding, dilation)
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
        return self.windows.output_grid(height, width)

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
