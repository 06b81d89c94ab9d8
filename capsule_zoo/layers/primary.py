"""The layer that turns a feature map into capsules."""

from typing import Literal

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError, TooSmallError
from capsule_zoo.contracts import Capsules
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import length
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import Spec, resolve


class PrimaryCapsules(nn.Module):
    """An unpadded convolution whose channels at one position form ``types`` capsules of ``dim``.

    Args:
        squash: A name, a mapping with options, or a class.
        activation: "length" takes the squashed pose's length. "sigmoid" gives each type a channel
            of its own for it, as matrix capsules do.
        groups: As in ``nn.Conv2d``.
    """

    def __init__(
        self,
        in_channels: int,
        types: int = 32,
        dim: int = 8,
        kernel_size: int | tuple[int, int] = 9,
        stride: int = 2,
        *,
        squash: Spec | None = None,
        activation: Literal["length", "sigmoid"] = "length",
        groups: int = 1,
    ) -> None:
        super().__init__()
        sides = (kernel_size,) if isinstance(kernel_size, int) else kernel_size
        if min(types, dim, stride, *sides) < 1:
            raise InputError(
                "The types, dim, kernel size and stride of primary capsules must be at least 1, "
                f"but got {types}, {dim}, {kernel_size} and {stride}."
            )
        if activation not in ("length", "sigmoid"):
            raise InputError(f"activation must be 'length' or 'sigmoid', but got {activation!r}.")
        self.types, self.dim, self.activation = types, dim, activation
        channels = types * (dim + (activation == "sigmoid"))
        self.conv = FastConv2d(in_channels, channels, kernel_size, stride, groups=groups)
        self.squash = resolve("squash", squash, default=default_name("squash")).build(dim)

    def output_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of capsules that a feature map of this size gives."""
        (tall, wide), stride = self.conv.kernel_size, self.conv.stride[0]
        if height < tall or width < wide:
            raise TooSmallError(
                f"the primary capsules' {tall}x{wide} kernel meets a {height}x{width} feature map"
            )
        return (height - tall) // stride + 1, (width - wide) // stride + 1

    def forward(self, features: Tensor) -> Capsules:
        """Return ``(batch, types * rows * cols, dim)`` capsules."""
        return self._cut_capsules(self.conv(features))

    def everywhere(self, features: Tensor) -> Capsules:
        """Return the capsules at every position, as if the stride were 1."""
        conv = self.conv
        return self._cut_capsules(F.conv2d(features, conv.weight, conv.bias, groups=conv.groups))

    def _cut_capsules(self, maps: Tensor) -> Capsules:
        grid = (maps.shape[2], maps.shape[3])
        raw = rearrange(maps, "b (t d) h w -> b (t h w) d", t=self.types)
        if self.activation == "sigmoid":
            return Capsules(self.squash(raw[..., :-1]), raw[..., -1].sigmoid(), grid=grid)
        pose = self.squash(raw)
        return Capsules(pose, length(pose).to(pose.dtype), grid=grid)
