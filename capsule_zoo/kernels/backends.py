"""The choice among the backends."""

import functools
import importlib.util
import os

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.kernels import native, triton_sweep, tuning
from capsule_zoo.kernels.operators import is_ordinary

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
        return tuning.fastest(poses, weight, with_triton=with_triton)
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
