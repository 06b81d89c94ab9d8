"""The choice among the backends: by rule and never by the clock, so that runs repeat."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.kernels import native, trial, triton_sweep
from capsule_zoo.kernels.arithmetic import allows_tf32
from capsule_zoo.kernels.gaussian import trial as gaussian_trial
from capsule_zoo.kernels.gaussian.trial import Form
from capsule_zoo.kernels.linear_sweep import kernel_dtype
from capsule_zoo.kernels.operators import is_ordinary
from capsule_zoo.kernels.trial import Matrices
from capsule_zoo.kernels.votes import Votes

BACKENDS = ("auto", "reference", "torch", "native", "triton")

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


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


def choose_backend(requested: str, votes: Votes) -> str:
    """Return the backend for one forward call. Only ``auto`` ever gives way to another."""
    poses = votes.poses
    if requested != "auto":
        require_backend(requested, poses.device)
        if requested in ("native", "triton"):
            _refuse(requested, _find_call_obstacle(votes))
        if requested == "triton":
            _refuse(requested, triton_sweep.shape_obstacle(votes.product_shape))
            if _can_check(votes):
                _refuse(requested, _find_triton_fault(*_describe_call(votes)))
        return requested
    if _find_call_obstacle(votes):
        return "torch"
    if poses.is_cpu:
        if not native.missing:
            return "native"
        if not torch.compiler.is_compiling():
            _announce_fallback()
    elif poses.device.type == "cuda":
        return choose_on_gpu(votes)
    return "torch"


def _refuse(backend: str, reason: str) -> None:
    if reason:
        raise InputError(f"The {backend} backend cannot run: {reason}. Use the backend 'auto'.")


def _find_call_obstacle(votes: Votes) -> str:
    """Return why a fused kernel cannot serve this particular call, or an empty string."""
    for dtype in (votes.poses.dtype, votes.weight.dtype):
        if dtype not in _FUSED_DTYPES:
            return f"it computes in float32, and was given {dtype}"
    return find_transform_obstacle()


def find_transform_obstacle() -> str:
    """Return why only torch's own operations will do at present, or an empty string."""
    is_compiling = torch.compiler.is_compiling()
    if torch.jit.is_tracing() or (is_compiling and torch.onnx.is_in_onnx_export()):
        return "a traced or exported model can hold only torch's own operations"
    if torch._C._are_functorch_transforms_active():
        return "it does not support the transforms of torch.func"
    if forward_ad._current_level >= 0:
        return "it has no forward-mode derivative"
    mode = None if is_compiling else _get_current_dispatch_mode()
    if mode is not None and type(mode).__module__ == "torch.utils.flop_counter":
        return "torch's FLOP counter cannot see inside it"
    return ""


@functools.cache
def _announce_fallback() -> None:
    notice(f"Routing runs on the much slower torch backend, because {native.missing}.")


def choose_on_gpu(votes: Votes) -> str:
    """Return ``triton`` if it serves this shape and passes its self-check, else ``torch``."""
    if not _HAS_TRITON or triton_sweep.shape_obstacle(votes.product_shape):
        return "torch"
    if not _can_check(votes) or _find_triton_fault(*_describe_call(votes)):
        return "torch"
    return "triton"


def _can_check(votes: Votes) -> bool:
    return torch.compiler.is_dynamo_compiling() or is_ordinary(votes.poses, votes.weight)


def _describe_call(votes: Votes) -> tuple[Matrices, Form, torch.device, torch.dtype]:
    """Return all that the linear and the Gaussian kernels are compiled for."""
    form = _read_matrices(votes.weight.shape), int(votes.poses.shape[2])
    device = votes.poses.device
    dtype = kernel_dtype("triton", votes.dtype, device)
    return _read_matrices(votes.product_shape), form, device, dtype


def _read_matrices(weight_shape: Sequence[int]) -> Matrices:
    return int(weight_shape[1]), int(weight_shape[2]), int(weight_shape[3])


def _find_triton_fault(
    matrices: Matrices, form: Form, device: torch.device, dtype: torch.dtype
) -> str:
    """Check both sweeps, as a routing may call either."""
    tf32 = allows_tf32()
    fault = _check_triton(trial.self_check, matrices, device, dtype, tf32)
    return fault or _check_triton(gaussian_trial.self_check, form, device, torch.float32, tf32)


# torch.compile then runs the check instead of tracing it. This is all that the decorator
# assume_constant_result does, after importing the whole compiler.
vars(_find_triton_fault)["_dynamo_marked_constant"] = True


@functools.cache
def _check_triton(
    check: Callable[..., float], shape: Any, device: torch.device, dtype: torch.dtype, tf32: bool
) -> str:
    """Return how the kernels fail, or an empty string. With ``tf32`` they are other kernels."""
    # The caller may be under inference mode, autocast or checkpointing, none of which is meant
    # for the check.
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        measure = functools.partial(check, "triton", device, dtype, [shape])
        passed, found = trial.judge_error(measure, device, dtype)
    if passed:
        return ""
    fault = f"its kernels failed their self-check on {device} ({found})"
    notice(f"Routing cannot use Triton, as {fault}. `capsule-zoo doctor` shows more.")
    return fault
