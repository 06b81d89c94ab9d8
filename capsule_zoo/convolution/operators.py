"""The kernels as torch operators, with gradients and with shapes for ``torch.compile``.

All maps that they return are channels-last.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.convolution import native
from capsule_zoo.kernels import buffers

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, None, None]


def _empty_maps(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(
        tuple(shape), dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _empty_output(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Sequence[int]
) -> Tensor:
    return _empty_maps(images, native.output_shape(images, weight, stride, padding))


def _direct_gradients(ctx: Any, grad: Tensor, images: Tensor, weight: Tensor) -> Gradients:
    """Return torch's own gradients, which can be differentiated again."""
    geometry = [ctx.stride] * 2, ctx.padding, [1, 1], False, [0, 0], 1
    grad_images, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad, images, weight, weight.shape[:1], *geometry, _needed(ctx)
    )
    return grad_images, grad_weight, grad_bias if _needed(ctx)[2] else None, None, None


def _needed(ctx: Any) -> list[bool]:
    return list(ctx.needs_input_grad[:3])


@torch.library.custom_op("capsule_zoo::winograd_conv2d", mutates_args=(), device_types="cpu")
def winograd_conv2d(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Sequence[int]
) -> Tensor:
    """Return ``conv2d(images, weight, bias, stride, padding)``."""
    output = _empty_output(images, weight, bias, stride, padding)
    native.run("winograd_forward", images, weight, stride, padding, bias=bias, output=output)
    return output


def _empty_winograd_gradients(
    grad: Tensor,
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
    need: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    return (
        _empty_maps(images, images.shape) if need[0] else images.new_empty(0),
        weight.new_empty(weight.shape if need[1] else (0,)),
    )


@torch.library.custom_op(
    "capsule_zoo::winograd_conv2d_backward", mutates_args=(), device_types="cpu"
)
def winograd_conv2d_backward(
    grad: Tensor,
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
    need: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the images and the weight; one that is not needed is empty."""
    grad_images = buffers.maps(images.shape) if need[0] else images.new_empty(0)
    grad_weight = weight.new_empty(weight.shape if need[1] else (0,))
    native.run(
        "winograd_backward",
        images,
        weight,
        stride,
        padding,
        grad_output=grad,
        grad_images=grad_images if need[0] else None,
        grad_weight=grad_weight if need[1] else None,
    )
    if need[0]:
        # The kernel skips the last rows and columns where no output looks at them.
        for axis, pad in zip((2, 3), padding, strict=True):
            seen = max((grad.shape[axis] - 1) * stride + weight.shape[axis] - pad, 0)
            grad_images.transpose(0, axis)[seen:].zero_()
    return grad_images, grad_weight


def _save_winograd(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, weight, _, ctx.stride, ctx.padding = inputs
    ctx.save_for_backward(images, weight)


def _winograd_gradients(ctx: Any, grad: Tensor) -> Gradients:
    images, weight = ctx.saved_tensors
    need = _needed(ctx)
    if torch.is_grad_enabled() or not any(need[:2]):
        return _direct_gradients(ctx, grad, images, weight)
    grad_images, grad_weight = winograd_conv2d_backward(
        grad, images, weight, ctx.stride, ctx.padding, need[:2]
    )
    return (
        grad_images if need[0] else None,
        grad_weight if need[1] else None,
        grad.sum((0, 2, 3)) if need[2] else None,
        None,
        None,
    )


@torch.library.custom_op("capsule_zoo::rectified_conv2d", mutates_args=(), device_types="cpu")
def rectified_conv2d(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Sequence[int]
) -> Tensor:
    """Return ``relu(conv2d(images, weight, bias, stride, padding))``."""
    output = buffers.maps(native.output_shape(images, weight, stride, padding))
    native.run("rectified_forward", images, weight, stride, padding, bias=bias, output=output)
    return output


def _empty_rectified_gradients(
    grad: Tensor,
    output: Tensor,
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
) -> Tensor:
    return weight.new_empty(weight.shape[0], weight[0].numel() + 1)


@torch.library.custom_op(
    "capsule_zoo::rectified_conv2d_backward", mutates_args=(), device_types="cpu"
)
def rectified_conv2d_backward(
    grad: Tensor,
    output: Tensor,
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: Sequence[int],
) -> Tensor:
    """Return, for each filter, the gradients of its weights and then that of its bias."""
    sums = _empty_rectified_gradients(grad, output, images, weight, stride, padding)
    native.run(
        "rectified_backward",
        images,
        weight,
        stride,
        padding,
        output=output,
        grad_output=grad,
        grad_weight=sums,
    )
    return sums


def _save_rectified(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, weight, _, ctx.stride, ctx.padding = inputs
    ctx.save_for_backward(images, weight, output)


def _rectified_gradients(ctx: Any, grad: Tensor) -> Gradients:
    images, weight, output = ctx.saved_tensors
    need = _needed(ctx)
    if torch.is_grad_enabled() or need[0]:
        gated = torch.ops.aten.threshold_backward(grad, output, 0)
        return _direct_gradients(ctx, gated, images, weight)
    sums = rectified_conv2d_backward(grad, output, images, weight, ctx.stride, ctx.padding)
    return (
        None,
        sums[:, :-1].contiguous().view(weight.shape) if need[1] else None,
        sums[:, -1].contiguous() if need[2] else None,
        None,
        None,
    )


winograd_conv2d.register_fake(_empty_output)
winograd_conv2d.register_autograd(_winograd_gradients, setup_context=_save_winograd)
winograd_conv2d_backward.register_fake(_empty_winograd_gradients)
rectified_conv2d.register_fake(_empty_output)
rectified_conv2d.register_autograd(_rectified_gradients, setup_context=_save_rectified)
rectified_conv2d_backward.register_fake(_empty_rectified_gradients)
