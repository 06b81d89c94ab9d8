"""3D convolutions over bands and space, then a 2D convolution."""

import math
from collections import OrderedDict

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Frontend, InputShape, TooSmallError
from capsule_zoo_plugins.frontend.conv import ACTIVATIONS, Activation, AnyBatchNorm, _per_layer

# Folding multiplies the arithmetic by depth / kernel. Up to this factor it is still faster.
FOLDING_LIMIT = 20
# With at most this many output positions, one matrix product trains faster than a convolution.
PRODUCT_POSITIONS = 9


class Conv3dFrontend(Frontend):
    """3D convolutions along bands, rows and columns, then a 2D convolution over all they found.

    The layout follows HybridSN (Roy et al. 2020, doi:10.1109/LGRS.2019.2918719). Each layer is
    batch-normalised. Bands are zero-padded, so any number will do; space is not, so a whole scene
    can be classified in one pass.

    Args:
        filters: The filters of each 3D convolution.
        band_kernel: Their extent in bands: one number for all, or one per 3D convolution.
        band_stride: Their stride in bands, likewise.
        spatial_kernel: Their extent in rows and columns, likewise.
        channels: The filters of the 2D convolution.
        kernel_size: Its extent.
        activation: The non-linearity.
        leak: The share of each 3D convolution's output that passes its activation unchanged.
            Few filters would otherwise lose the small differences between similar classes.
        scales: The input is this many equal stacks of bands, which share the 3D convolutions and
            divide the 2D one's filters among them. A run on a scene sets it to match its features.
            Stacks are joined if it does not divide both numbers of channels.
    """

    slidable = True

    def __init__(
        self,
        input_shape: InputShape,
        *,
        filters: tuple[int, ...] = (4, 8),
        band_kernel: tuple[int, ...] = (5, 3),
        band_stride: tuple[int, ...] = (2, 2),
        spatial_kernel: tuple[int, ...] = (3, 1),
        channels: int = 128,
        kernel_size: int = 3,
        activation: Activation = "relu",
        leak: float = 0.5,
        scales: int = 1,
    ) -> None:
        super().__init__(input_shape)
        if not filters or min(*filters, channels, kernel_size, scales) < 1:
            raise ValueError(
                "filters, channels, kernel_size and scales must be positive, got "
                f"{list(filters)}, {channels}, {kernel_size} and {scales}."
            )
        if not 0 <= leak <= 1:
            raise ValueError(f"leak must lie in [0, 1], got {leak}.")
        kernels = _per_layer("band_kernel", band_kernel, len(filters), least=1)
        strides = _per_layer("band_stride", band_stride, len(filters), least=1)
        sides = _per_layer("spatial_kernel", spatial_kernel, len(filters), least=1)
        reach = sum(side - 1 for side in sides) + kernel_size
        if min(input_shape[1:]) < reach:
            raise TooSmallError(f"the front end's convolutions together span {reach}x{reach}")

        self.groups = groups = math.gcd(scales, input_shape[0], channels)
        self.spectral = nn.Sequential()
        before, depth = 1, input_shape[0] // groups
        for after, kernel, stride, side in zip(filters, kernels, strides, sides, strict=True):
            conv = FoldedConv3d(before, after, depth, kernel, stride, side)
            before, depth = after, conv.out_depth
            self.spectral.append(_block(conv, before * depth, _leaky(activation, leak)))
        merge = MergingConv2d(before * depth, channels // groups, kernel_size, groups)
        self.spatial = _block(merge, channels, ACTIVATIONS[activation]())

    def forward(self, inputs: Tensor) -> Tensor:
        found = self.spectral(rearrange(inputs, "b (g d) h w -> (b g) d h w", g=self.groups))
        return self.spatial(rearrange(found, "(b g) d h w -> b (g d) h w", g=self.groups))


class FoldedConv3d(nn.Conv3d):
    """A 3D convolution on ``(batch, filters * depth, height, width)``, filters outermost.

    With few filters, libraries run a 3D convolution far below their speed in 2D. Writing the
    kernel out for every pair of input and output band gives a 2D convolution with the same result.
    """

    def __init__(
        self, before: int, after: int, depth: int, kernel: int, stride: int, side: int
    ) -> None:
        padding = kernel // 2
        super().__init__(
            before, after, (kernel, side, side), (stride, 1, 1), (padding, 0, 0), bias=False
        )
        self.depth = depth
        self.out_depth = (depth + 2 * padding - kernel) // stride + 1
        self.folds = depth <= FOLDING_LIMIT * kernel
        # Which tap joins each output band to each input band; `kernel` stands for none.
        taps = torch.arange(depth) - stride * torch.arange(self.out_depth)[:, None] + padding
        taps = torch.where((taps >= 0) & (taps < kernel), taps, kernel)
        self.taps: Tensor
        self.register_buffer("taps", taps.flatten(), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        if not self.folds:
            return super().forward(input.unflatten(1, (-1, self.depth))).flatten(1, 2)
        by_tap = F.pad(rearrange(self.weight, "o i k h w -> k (o h w i)"), (0, 0, 0, 1))
        banded = rearrange(
            by_tap.index_select(0, self.taps),
            "(e d) (o h w i) -> (o e) h w (i d)",
            d=self.depth,
            o=self.out_channels,
            h=self.kernel_size[1],
            i=self.in_channels,
        )
        side = self.kernel_size[1]
        rows, cols = input.shape[2] - side + 1, input.shape[3] - side + 1
        if not self.training or rows * cols > PRODUCT_POSITIONS:
            return F.conv2d(input, banded.permute(0, 3, 1, 2))
        windows = input.permute(0, 2, 3, 1)
        if side > 1:
            windows = windows.unfold(1, side, 1).unfold(2, side, 1).movedim(3, -1).flatten(3)
        return F.linear(windows, banded.flatten(1)).permute(0, 3, 1, 2)


class MergingConv2d(nn.Conv2d):
    """An unpadded convolution that trains as a linear layer where it covers its whole input."""

    def __init__(self, before: int, after: int, side: int, groups: int) -> None:
        super().__init__(groups * before, groups * after, side, groups=groups, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.shape[2:] == self.kernel_size:
            windows = input.reshape(len(input), self.groups, -1).transpose(0, 1)
            weights = self.weight.reshape(self.groups, -1, windows.shape[2])
            return rearrange(windows @ weights.mT, "g b o -> b (g o) 1 1")
        return super().forward(input)


class Leaky(nn.Module):
    """``leak * x + (1 - leak) * activation(x)``."""

    def __init__(self, activation: nn.Module, leak: float) -> None:
        super().__init__()
        self.activation = activation
        self.leak = leak

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.lerp(self.activation(inputs), inputs, self.leak)


def _leaky(activation: Activation, leak: float) -> nn.Module:
    return nn.LeakyReLU(leak) if activation == "relu" else Leaky(ACTIVATIONS[activation](), leak)


def _block(conv: nn.Module, channels: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=conv, norm=AnyBatchNorm(channels), activation=activation))
