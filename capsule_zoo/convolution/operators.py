"""The kernels as torch operators, with gradients and with shapes for ``torch.compile``.

All maps that they return are channels-last.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.convolution import native
from capsule_zoo.convolution.native import Pair
from capsule_zoo.kernels import buffers


@torch.library.custom_op("capsule_zoo::conv2d", mutates_args=(), device_types="cpu")
def conv2d(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Pair, relu: bool
) -> Tensor:
    """Return the convolution: by Winograd's method, or with ``relu`` directly and rectified."""
    shape = native.output_shape(images, weight, stride, padding)
    output = buffers.empty(shape, torch.channels_last) if relu else _empty_maps(images, shape)
    kernel = "rectified_forward" if relu else "winograd_forward"
    native.run(kernel, images, weight, stride, padding, bias=bias, output=output)
    return output


@torch.library.custom_op("capsule_zoo::winograd_backward", mutates_args=(), device_types="cpu")
def winograd_backward(
    grad: Tensor, images: Tensor, weight: Tensor, stride: int, padding: Pair, need: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the images and the weight; one that is not needed is empty."""
    grad_images = buffers.empty(images.shape, torch.channels_last) if need[0] else None
    grad_weight = weight.new_empty(weight.shape) if need[1] else None
    tensors = {"grad_output": grad, "grad_images": grad_images, "grad_weight": grad_weight}
    native.run("winograd_backward", images, weight, stride, padding, **tensors)
    if grad_images is None:
        grad_images = images.new_empty(0)
    else:
        # The kernel skips the last rows and columns where no output looks at them.
        for axis, pad in zip((2, 3), padding, strict=True):
            seen = max((grad.shape[axis] - 1) * stride + weight.shape[axis] - pad, 0)
            grad_images.transpose(0, axis)[seen:].zero_()
    return grad_images, weight.new_empty(0) if grad_weight is None else grad_weight


@torch.library.custom_op("capsule_zoo::rectified_backward", mutates_args=(), device_types="cpu")
def rectified_backward(
    grad: Tensor, images: Tensor, weight: Tensor, stride: int, padding: Pair, output: Tensor
) -> Tensor:
    """Return, for each filter, the gradients of its weights and then that of its bias."""
    sums = _empty_filter_sums(grad, images, weight)
    tensors = {"output": output, "grad_output": grad, "grad_weight": sums}
    native.run("rectified_backward", images, weight, stride, padding, **tensors)
    return sums


def _empty_maps(like: Tensor, shape: Sequence[int]) -> Tensor:
    layout = torch.channels_last
    return torch.empty(tuple(shape), dtype=like.dtype, device=like.device, memory_format=layout)


@conv2d.register_fake
def _empty_output(images: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    return _empty_maps(images, native.output_shape(images, weight, *options[:2]))


@winograd_backward.register_fake
def _empty_gradients(grad: Tensor, images: Tensor, weight: Tensor, *options: Any) -> Any:
    need_images, need_weight = options[-1]
    grad_images = _empty_maps(images, images.shape) if need_images else images.new_empty(0)
    return grad_images, weight.new_empty(weight.shape if need_weight else 0)


def _empty_filter_sums(grad: Tensor, images: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return weight.new_empty(weight.shape[0], weight[0].numel() + 1)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, weight, _, ctx.stride, ctx.padding, relu = inputs
    ctx.save_for_backward(images, weight, output if relu else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    images, weight, rectified = ctx.saved_tensors
    need, call = list(ctx.needs_input_grad[:3]), (grad, images, weight, ctx.stride, ctx.padding)
    # Only torch's own gradients can be differentiated again.
    if rectified is None and any(need[:2]) and not torch.is_grad_enabled():
        found = *winograd_backward(*call, need[:2]), grad.sum((0, 2, 3)) if need[2] else None
    elif rectified is not None and not need[0] and not torch.is_grad_enabled():
        sums = rectified_backward(*call, rectified)
        found = None, sums[:, :-1].contiguous().view(weight.shape), sums[:, -1].contiguous()
    else:
        gated = grad if rectified is None else torch.ops.aten.threshold_backward(grad, rectified, 0)
        geometry = weight.shape[:1], [ctx.stride] * 2, ctx.padding, [1, 1], False, [0, 0], 1
        found = torch.ops.aten.convolution_backward(gated, images, weight, *geometry, need)
    wanted = [each if needed else None for each, needed in zip(found, need, strict=True)]
    return *wanted, None, None, None


rectified_backward.register_fake(_empty_filter_sums)
conv2d.register_autograd(_backward, setup_context=_save_for_backward)
