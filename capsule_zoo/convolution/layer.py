"""The convolution layer, and the rule by which it chooses a method."""

import torch
from torch import Tensor, nn

from capsule_zoo.convolution.native import available, conv2d, has_transforms, output_shape
from capsule_zoo.convolution.transforms import choose_tile, count_taps
from capsule_zoo.kernels.backends import find_transform_obstacle

# Below these the kernels do not win; docs/performance.md has the measurements.
MIN_CHANNELS = 64
MIN_TILES = 4
MIN_SAVING = 3
MIN_MULTIPLICATIONS = 2**27
MIN_FUSED_CHANNELS = 128
MIN_FUSED_OUTPUTS = 2**20
MIN_FUSED_KERNEL = 5
MAX_FUSED_WINDOW = 256
# Without one, half precision saves less than the kernels do in float32.
_HAS_MATRIX_UNIT = torch.cpu._is_amx_tile_supported()


class FastConv2d(nn.Conv2d):
    """``nn.Conv2d`` that does less arithmetic for large kernels on a CPU.

    The constructor, parameters, initial values and state dict are those of ``nn.Conv2d``, and so
    is the result, up to float32 rounding. The method follows from shapes, dtype and processor and
    never from timing, so runs repeat exactly.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this plain form)
            if self._kernels_apply(input) and self._winograd_wins(input):
                output = self._convolve(input, relu=False)
                if torch.is_autocast_enabled("cpu"):
                    output = output.to(torch.get_autocast_dtype("cpu"))
                like_torch = input.stride(1) == 1 or self.weight.stride(1) == 1
                return output if like_torch else output.contiguous()
        return self._conv_forward(input, self.weight, self.bias)

    def rectified(self, images: Tensor) -> Tensor:
        """Return ``relu(self(images))``, in one pass where that is faster.

        The result may be channels-last, which a following ``FastConv2d`` reads without a copy,
        and float32 even under autocast.
        """
        if self._kernels_apply(images) and self._fusing_wins(images):
            return self._convolve(images, relu=True)
        return torch.relu(self(images))

    def _convolve(self, images: Tensor, relu: bool) -> Tensor:
        return conv2d(images.float(), self.weight, self.bias, self.stride[0], self._margins(), relu)

    def _margins(self) -> list[int]:
        return list(self._reversed_padding_repeated_twice[::-2])

    def _output_shape(self, images: Tensor) -> tuple[int, ...]:
        return output_shape(images, self.weight, self.stride[0], self._margins())

    def _kernels_apply(self, images: Tensor) -> bool:
        """Return whether the kernels can compute this call. Bad input is left to torch's errors."""
        is_cast = torch.is_autocast_enabled("cpu")
        half = torch.get_autocast_dtype("cpu") if is_cast else torch.float32
        parameters = [tensor for tensor in (self.weight, self.bias) if tensor is not None]
        return (
            available()
            and _is_plain(images, torch.float32, half)
            and all(_is_plain(tensor, torch.float32) for tensor in parameters)
            and not (find_transform_obstacle() or (is_cast and _HAS_MATRIX_UNIT))
            and not torch.compiler.is_exporting()
            and self.groups == 1
            and self.dilation == (1, 1)
            and self.kernel_size[0] == self.kernel_size[1]
            and self.stride[0] == self.stride[1]
            and self.padding_mode == "zeros"
            and (self.padding != "same" or self.kernel_size[0] % 2 == 1)
            and images.dim() == 4
            and images.shape[1] == self.in_channels
            and all(size > 0 for size in (*images.shape, *self._output_shape(images)))
        )

    def _winograd_wins(self, images: Tensor) -> bool:
        kernel, stride = self.kernel_size[0], self.stride[0]
        if not has_transforms(kernel, stride) or count_taps(kernel, stride) < 3:
            return False
        batch, _, height, width = self._output_shape(images)
        tile = choose_tile(height, width, count_taps(kernel, stride))
        tiles = ((height + tile - 1) // tile) * ((width + tile - 1) // tile)
        products = tiles * (stride * tile + kernel) ** 2
        return (
            min(self.in_channels, self.out_channels) >= MIN_CHANNELS
            and batch * tiles >= MIN_TILES
            and height * width * kernel**2 >= MIN_SAVING * products
            and batch * height * width * self.weight.numel() >= MIN_MULTIPLICATIONS
        )

    def _fusing_wins(self, images: Tensor) -> bool:
        batch, channels, height, width = self._output_shape(images)
        return (
            self.in_channels * self.kernel_size[0] ** 2 <= MAX_FUSED_WINDOW
            and self.kernel_size[0] >= MIN_FUSED_KERNEL
            and channels >= MIN_FUSED_CHANNELS
            and batch * channels * height * width >= MIN_FUSED_OUTPUTS
            # A subclass's forward, and hooks such as pruning's, run only if the layer is called.
            and type(self).forward is FastConv2d.forward
            and not (self._forward_hooks or self._forward_pre_hooks)
            and not (self._backward_hooks or self._backward_pre_hooks)
        )


def _is_plain(tensor: Tensor, *dtypes: torch.dtype) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.dtype in dtypes
