"""The choice among the backends: by rule on a CPU, by checking and timing them on a GPU."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.kernels import native, trial, triton_sweep
from capsule_zoo.kernels.operators import is_ordinary
from capsule_zoo.kernels.sweep import kernel_dtype

BACKENDS = ("auto", "reference", "torch", "native", "triton")

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_ROUNDS = 3
_LARGEST_BATCH = 1024  # beyond it, every candidate's time grows in proportion
_latest: dict[tuple[int, ...], str] = {}


def find_obstacle(backend: str, device: torch.device) -> str:
    """Return why a backend cannot run on a device, or an empty string if it can."""
    if backend == "native":
        if device.type not in ("cpu", "meta"):
            return f"it runs on the CPU, and the device is {device.type}"
        return native.missing
    if backend == "triton":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if device.type not in ("cuda", "meta") and not interpreted:
            return f"it needs a CUDA device, and the device is {device.type}"
        if not _HAS_TRITON:
            return "the triton package is not installed"
    return ""


def require_backend(requested: str, device: torch.device) -> None:
    """Refuse a backend that is unknown or cannot run on ``device``."""
    if requested not in BACKENDS:
        raise InputError(f"Unknown backend '{requested}'. {choices(requested, BACKENDS)}")
    _refuse(requested, find_obstacle(requested, device))
    is_native = requested in ("auto", "native") and device.type == "cpu" and not native.missing
    if is_native and not torch.compiler.is_compiling():
        native.instruction_set()  # refuses a misspelt one


def choose_backend(requested: str, poses: Tensor, weight: Tensor) -> str:
    """Return the backend for one forward call. Only ``auto`` ever gives way to another."""
    if requested != "auto":
        require_backend(requested, poses.device)
        if requested in ("native", "triton"):
            _refuse(requested, _find_call_obstacle(poses, weight))
        if requested == "triton":
            _refuse(requested, triton_sweep.shape_obstacle(weight.shape))
        return requested
    if _find_call_obstacle(poses, weight):
        return "torch"
    if poses.device.type == "cpu":
        if not native.missing:
            return "native"
        if not torch.compiler.is_compiling():
            _announce_fallback()
    elif poses.device.type == "cuda" and (
        torch.compiler.is_compiling() or is_ordinary(poses, weight)
    ):
        with_triton = _HAS_TRITON and not triton_sweep.shape_obstacle(weight.shape)
        return choose_fastest(poses, weight, with_triton=with_triton)
    return "torch"


def _refuse(backend: str, reason: str) -> None:
    if reason:
        raise InputError(f"The {backend} backend cannot run: {reason}. Use the backend 'auto'.")


def _find_call_obstacle(poses: Tensor, weight: Tensor) -> str:
    """Return why a fused kernel cannot serve this particular call, or an empty string."""
    for dtype in (poses.dtype, weight.dtype):
        if dtype not in _FUSED_DTYPES:
            return f"it computes in float32, and was given {dtype}"
    return find_transform_obstacle()


def find_transform_obstacle() -> str:
    """Return why only torch's own operations will do at present, or an empty string."""
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return "a traced or exported model can hold only torch's own operations"
    if torch._C._are_functorch_transforms_active():
        return "it does not support the transforms of torch.func"
    if forward_ad._current_level >= 0:
        return "it has no forward-mode derivative"
    mode = None if torch.compiler.is_compiling() else _get_current_dispatch_mode()
    if mode is not None and type(mode).__module__ == "torch.utils.flop_counter":
        return "torch's FLOP counter cannot see inside it"
    return ""


@functools.cache
def _announce_fallback() -> None:
    notice(f"Routing runs on the much slower torch backend, because {native.missing}.")


def choose_fastest(poses: Tensor, weight: Tensor, *, with_triton: bool) -> str:
    """Return a GPU's fastest sound backend. The first call for a shape measures, others recall."""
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
