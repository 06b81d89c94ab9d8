"""The C kernels as torch operators, with gradients and with shapes for ``torch.compile``.

All maps that they return are channels-last.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.convolution.transforms import MAX_TAPS, choose_tile, count_taps, transforms
from capsule_zoo.kernels import buffers
from capsule_zoo.kernels import native as processor

_native, INSTRUCTION_SETS, missing = processor.load_extension("capsule_zoo.convolution")
missing = missing or processor.missing

Pair = Sequence[int]
_OPERANDS = ("bias", "output", "grad_output", "grad_images", "grad_weight")


def available() -> bool:
    """Return whether there are kernels for the instruction set in use."""
    return not missing and processor.instruction_set() in INSTRUCTION_SETS


def output_shape(images: Tensor, weight: Tensor, stride: int, padding: Pair) -> tuple[int, ...]:
    """Return the shape of the convolution's result."""
    height = (images.shape[2] + 2 * padding[0] - weight.shape[2]) // stride + 1
    width = (images.shape[3] + 2 * padding[1] - weight.shape[3]) // stride + 1
    return images.shape[0], weight.shape[0], height, width


def has_transforms(kernel: int, stride: int) -> bool:
    """Return whether every stride phase of the kernel has a number of taps that Winograd takes."""
    return stride <= 2 and 2 * stride <= kernel <= MAX_TAPS * stride


def run(
    kernel: str, images: Tensor, weight: Tensor, stride: int, padding: Pair, **given: Tensor | None
) -> None:
    """Run a kernel. Those of ``_OPERANDS`` that it fills must be dense; maps channels-last."""
    bias, output, grad_output, grad_images, grad_weight = map(given.get, _OPERANDS)
    if not available():
        raise RuntimeError("The convolution kernels need the C extension and a CPU with AVX2.")
    side = weight.shape[3]
    shape = output_shape(images, weight, stride, padding)
    if min(*shape[1:], *images.shape[1:], side, stride) < 1 or min(padding) < 0:
        raise ValueError(f"Cannot convolve {tuple(images.shape)} with {tuple(weight.shape)}.")
    _check(images, images.shape)
    _check(weight, (shape[1], images.shape[1], side, side))
    _check(bias, shape[1:2])
    _check(output, shape)
    _check(grad_output, shape)

    tile = points = table = 0
    winograd = kernel.startswith("winograd")
    if winograd:
        if not has_transforms(side, stride):
            raise ValueError(f"No Winograd transforms for kernel {side} with stride {stride}.")
        taps = count_taps(side, stride)
        tile = choose_tile(shape[2], shape[3], taps)
        matrices = transforms(tile, side, stride)
        points, table = tile + taps, matrices.ctypes.data
    if not shape[0]:
        if grad_weight is not None:
            grad_weight.zero_()
        return

    images = _channels_last(images) if winograd else images.contiguous()
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    output = None if output is None else _channels_last(output)
    grad_output = None if grad_output is None else _channels_last(grad_output)
    tensors = (images, weight, bias, output, grad_output, grad_images, grad_weight)
    arguments = (
        kernel,
        (processor.instruction_set(), processor.threads(), processor.thread_pool),
        tuple(images.shape),
        shape[1:],
        (side, stride, *padding),
        (tile, points, table),
        tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
    )
    workspace = buffers.floats(_native.run(*arguments, 0))
    _native.run(*arguments, workspace.data_ptr())


def _channels_last(maps: Tensor) -> Tensor:
    if maps.is_contiguous(memory_format=torch.channels_last):
        return maps
    return buffers.empty(maps.shape, torch.channels_last).copy_(maps)


def _check(tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype != torch.float32):
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise ValueError(f"Expected float32 of shape {tuple(shape)}, got {found}.")


@torch.library.custom_op("capsule_zoo::conv2d", mutates_args=(), device_types="cpu")
def conv2d(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Pair, relu: bool
) -> Tensor:
    """Return the convolution: by Winograd's method, or with ``relu`` directly and rectified."""
    shape = output_shape(images, weight, stride, padding)
    output = buffers.empty(shape, torch.channels_last) if relu else _empty_maps(images, shape)
    kernel = "rectified_forward" if relu else "winograd_forward"
    run(kernel, images, weight, stride, padding, bias=bias, output=output)
    return output


@torch.library.custom_op("capsule_zoo::winograd_backward", mutates_args=(), device_types="cpu")
def winograd_backward(
    grad: Tensor, images: Tensor, weight: Tensor, stride: int, padding: Pair, need: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the images and the weight; one that is not needed is empty."""
    grad_images = buffers.empty(images.shape, torch.channels_last) if need[0] else None
    grad_weight = buffers.empty(weight.shape) if need[1] else None
    tensors = {"grad_output": grad, "grad_images": grad_images, "grad_weight": grad_weight}
    run("winograd_backward", images, weight, stride, padding, **tensors)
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
    run("rectified_backward", images, weight, stride, padding, **tensors)
    return sums


def _empty_maps(like: Tensor, shape: Sequence[int]) -> Tensor:
    layout = torch.channels_last
    return torch.empty(tuple(shape), dtype=like.dtype, device=like.device, memory_format=layout)


@conv2d.register_fake
def _empty_output(images: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    return _empty_maps(images, output_shape(images, weight, *options[:2]))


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
