"""Calls into the C kernels, with their arguments checked and laid out."""

from collections.abc import Sequence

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
