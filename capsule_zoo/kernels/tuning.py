"""How ``auto`` chooses on a GPU: check the Triton kernels, then time every candidate."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo._base.errors import notice
from capsule_zoo.kernels import trial
from capsule_zoo.kernels.sweep import kernel_dtype

_ROUNDS = 3
_LARGEST_BATCH = 1024  # beyond it, every candidate's time grows in proportion

_latest: dict[tuple[int, ...], str] = {}


def fastest(poses: Tensor, weight: Tensor, *, with_triton: bool) -> str:
    """Return the fastest sound backend. The first call for a shape measures; later ones recall."""
    shape = tuple(weight.shape)
    if torch.compiler.is_compiling() or (
        poses.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return _latest.get(shape, "torch")  # nothing can be run for real here
    dtype = kernel_dtype("triton", torch.promote_types(poses.dtype, weight.dtype), poses.device)
    batch = min(1 << (poses.shape[0] - 1).bit_length(), _LARGEST_BATCH)
    training = torch.is_grad_enabled() and (poses.requires_grad or weight.requires_grad)
    repeatable = torch.are_deterministic_algorithms_enabled()
    trial_problem = (batch, *shape), poses.device, dtype
    _latest[shape] = _measure(trial_problem, training, with_triton, repeatable)
    return _latest[shape]


@functools.cache
def _measure(like: tuple[Any, ...], training: bool, with_triton: bool, repeatable: bool) -> str:
    sizes, device, dtype = like
    # The caller may be under inference mode, autocast or checkpointing, none of which is meant
    # for the trial.
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        candidates = ["torch", "reference"]
        if with_triton and _triton_is_sound(sizes[2:], device, dtype):
            candidates.insert(0, "triton")
        if repeatable:
            return candidates[0]
        problem = trial.random_problem(sizes, device, dtype)
        return min(candidates, key=lambda backend: _time(problem, backend, training))


@functools.cache
def _triton_is_sound(matrices: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> bool:
    """Check the kernels as compiled for these (parents, out_dim, in_dim), and say if they fail."""
    check = functools.partial(trial.self_check, "triton", device, dtype, (19, 7, *matrices))
    passed, fault = trial.judge_error(check, device, dtype)
    if not passed:
        notice(
            f"The Triton kernels failed their self-check on {device} ({fault}), so routing runs "
            "without them. `capsule-zoo doctor` shows more."
        )
    return passed


def _time(problem: Sequence[Tensor], backend: str, training: bool) -> float:
    forward = functools.partial(trial.route, problem[0], problem[1], backend)
    work = functools.partial(trial.with_gradients, problem, backend) if training else forward
    try:
        work()  # compiles, and fills the allocator's cache
        return min(trial.seconds(work, problem[0].device) for _ in range(_ROUNDS))
    except torch.OutOfMemoryError:
        return float("inf")
