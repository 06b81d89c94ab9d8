"""Tile sizes for the Triton kernels, and their launch. Importing this does not import Triton."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.arithmetic import allows_tf32
from capsule_zoo.kernels.normalisers import NORMALISERS

_TENSOR_CORE_SIDE = 16  # the least size of a matrix product's every axis
_TENSOR_CORE_TILE = 8192  # the most numbers in a tile of votes or weights that they are used for
_SHARED_MEMORY = 64 << 10  # bytes that any GPU allows a program
_LARGEST_TILE = 32768
_PROGRAMS = 512  # enough to give each multiprocessor of a large GPU several
_LEAST_CHUNK = 3  # steps of a program's loop; so even the self-check's small problem loops


def pad_to_power(size: int) -> int:
    """Round up to a power of two."""
    power = 1
    while power < size:
        power *= 2
    return power


def shape_obstacle(weight_shape: Sequence[int]) -> str:
    """Return why weights of this shape are beyond the kernels, or an empty string."""
    _, parents, out_dim, in_dim = weight_shape
    if pad_to_power(parents) * pad_to_power(out_dim) * pad_to_power(in_dim) > _LARGEST_TILE:
        return f"one child's weights, {parents}x{out_dim}x{in_dim}, do not fit in a GPU's registers"
    return ""


def constants(weight_shape: Sequence[int], dtype: torch.dtype, *, backward: bool) -> dict[str, Any]:
    """Return the kernels' compile-time sizes and their number of warps."""
    if reason := shape_obstacle(weight_shape):
        raise InputError(f"The triton backend cannot run: {reason}. Use the backend 'auto'.")
    _, parents, out_dim, in_dim = weight_shape
    pad_m, pad_d, pad_k = pad_to_power(parents), pad_to_power(out_dim), pad_to_power(in_dim)
    rows = pad_m * pad_d
    # Three TF32 products give float32 accuracy.
    precision = "tf32x3" if dtype == torch.float32 and not allows_tf32() else "tf32"
    tile = rows * max(pad_k, _TENSOR_CORE_SIDE)
    # Tensor cores take their operands through shared memory, and tf32x3 splits each in two.
    staged = tile * dtype.itemsize * (4 if backward else 1) * (2 if precision == "tf32x3" else 1)
    if rows >= _TENSOR_CORE_SIDE and tile <= _TENSOR_CORE_TILE and staged <= _SHARED_MEMORY:
        block, pad_k = _TENSOR_CORE_SIDE, max(pad_k, _TENSOR_CORE_SIDE)
    else:
        block, precision = max(1, min(32, _LARGEST_TILE // 2 // (rows * pad_k))), ""
    return {
        **{"M": parents, "D": out_dim, "K": in_dim, "PAD_M": pad_m, "PAD_D": pad_d, "PAD_K": pad_k},
        **{"BLOCK": block, "PRECISION": precision, "num_warps": 4 if rows <= 128 else 8},
        "num_stages": 1,  # more would hold whole tiles in shared memory, and overflow it
    }


def size_to_loop(matrices: Sequence[int], dtype: torch.dtype) -> tuple[int, int]:
    """Return a batch and children on which each kernel loops, in a whole chunk and a part."""
    blocks = [constants((1, *matrices), dtype, backward=back)["BLOCK"] for back in (False, True)]
    return _LEAST_CHUNK * max(blocks) + 3, 2 * _LEAST_CHUNK + 1


def sum_votes(poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str) -> Tensor:
    """Return the sums that ``operators.py`` describes."""
    from capsule_zoo.kernels.triton_kernels import sum_votes_kernel

    sizes = constants(weight.shape, weight.dtype, backward=False)
    blocks = math.ceil(poses.shape[0] / sizes["BLOCK"])
    chunks, chunk_size = split_loop(weight.shape[0], blocks)
    partial = poses.new_empty((chunks, *operands.shape[1:]), dtype=torch.float32)
    kernel = sum_votes_kernel[blocks, chunks]
    sizes["OPERANDS"] = len(operands)
    _launch(kernel, sizes, (poses, weight, operands, partial), chunk_size, normaliser)
    return partial.sum(0)


def gradients(
    poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str
) -> tuple[Tensor, Tensor]:
    """Return du and dW, as ``operators.py`` describes."""
    from capsule_zoo.kernels.triton_kernels import gradients_kernel

    sizes = constants(weight.shape, weight.dtype, backward=True)
    blocks = math.ceil(poses.shape[0] / sizes["BLOCK"])
    chunks, chunk_size = split_loop(blocks, weight.shape[0])
    d_poses = poses.new_empty(poses.shape, dtype=torch.float32)
    partial = weight.new_empty((chunks, *weight.shape), dtype=torch.float32)
    kernel = gradients_kernel[weight.shape[0], chunks]
    sizes["count"] = len(operands)
    _launch(kernel, sizes, (poses, weight, operands, d_poses, partial), chunk_size, normaliser)
    return d_poses, partial.sum(0) if chunks > 1 else partial[0]


def split_loop(steps: int, programs: int) -> tuple[int, int]:
    """Cut a loop into chunks so as to occupy the GPU. Return their number and their length.

    Each chunk writes a partial result: unlike atomic additions, their sum repeats exactly.
    """
    chunk_size = max(math.ceil(steps / math.ceil(_PROGRAMS / programs)), min(steps, _LEAST_CHUNK))
    return math.ceil(steps / chunk_size), chunk_size


def select_device(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _launch(
    kernel: Any, sizes: dict[str, Any], tensors: Sequence[Tensor], chunk_size: int, normaliser: str
) -> None:
    poses, weight, operands, *outputs = tensors
    count = operands.shape[0]
    with select_device(poses):
        kernel(
            poses.to(weight.dtype).contiguous(),
            weight.contiguous(),
            operands.float().contiguous() if count else outputs[0],  # any address: it is not read
            *outputs,
            *poses.shape[:2],
            chunk_size,
            NORMALISERS.index(normaliser),
            **sizes,
        )
