from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import FastConv2d, Frontend, InputShape, TooSmallError

Activation = Literal["relu", "tanh", "gelu", "silu", "leaky-relu"]
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky-relu": nn.LeakyReLU,
}


class ConvFrontend(Frontend):
    """A stack of 2D convolutions; by default the single 9x9 layer of the original CapsNet.

    Each layer is a convolution, the activation, then batch normalisation if asked for. The
    defaults follow Sabour, Frosst and Hinton (2017), arXiv:1710.09829.

    Args:
        channels: Output channels, one number per layer.
        kernel_size: One size for all layers, or one per layer.
        stride: Likewise.
        padding: Likewise. With a stride or padding, scenes are classified patch by patch.
        activation: The non-linearity.
        batch_norm: Whether to normalise after each activation.
    """

    def __init__(
        self,
        input_shape: InputShape,
        *,
        channels: tuple[int, ...] = (256,),
        kernel_size: tuple[int, ...] = (9,),
        stride: tuple[int, ...] = (1,),
        padding: tuple[int, ...] = (0,),
        activation: Activation = "relu",
        batch_norm: bool = False,
    ) -> None:
        super().__init__(input_shape)
        if not channels or min(channels) < 1:
            raise ValueError(f"channels must be one or more positive numbers, got {channels}.")
        kernels = _per_layer("kernel_size", kernel_size, len(channels), least=1)
        strides = _per_layer("stride", stride, len(channels), least=1)
        pads = _per_layer("padding", padding, len(channels), least=0)
        self.slidable = max(strides) == 1 and max(pads) == 0
        self.activation = ACTIVATIONS[activation]()
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        before, side = input_shape[0], min(input_shape[1:])
        for after, kernel, step, pad in zip(channels, kernels, strides, pads, strict=True):
            if side + 2 * pad < kernel:
                raise TooSmallError(f"a {kernel}x{kernel} convolution meets a map {side} wide")
            self.convs.append(FastConv2d(before, after, kernel, step, pad))
            self.norms.append(AnyBatchNorm(after) if batch_norm else nn.Identity())
            before, side = after, (side + 2 * pad - kernel) // step + 1

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.convs) > 1:
            # The layout carries through the stack, and spares each convolution its reordering.
            inputs = inputs.clone(memory_format=torch.channels_last)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            if isinstance(self.activation, nn.ReLU) and isinstance(conv, FastConv2d):
                inputs = norm(conv.rectified(inputs))
            else:
                inputs = norm(self.activation(conv(inputs)))
        return inputs


class AnyBatchNorm(nn.BatchNorm2d):
    """Batch normalisation that takes its running statistics for a batch of one value."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.numel() <= self.num_features:
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(input)


def _per_layer(name: str, values: tuple[int, ...], layers: int, *, least: int) -> tuple[int, ...]:
    if len(values) not in (1, layers) or min(values) < least:
        raise ValueError(
            f"{name} must be one number or {layers}, one per entry of channels, each at least "
            f"{least}; got {list(values)}."
        )
    return values * (layers // len(values))
