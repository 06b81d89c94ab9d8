"""Versions, devices, a self-check of every kernel, and the plugins that fail to load."""

import functools
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError
from capsule_zoo.benchmarking import machine
from capsule_zoo.convolution import native as convolution
from capsule_zoo.convolution.operators import rectified_conv2d, winograd_conv2d
from capsule_zoo.kernels import choose_backend, native, trial
from capsule_zoo.kernels.backends import find_obstacle

_PACKAGES = ("torch", "triton", "numpy", "timm", "h5py", "scikit-learn", "rasterio", "onnxruntime")
_MNIST_LAYER = (128, 1152, 10, 16, 8)


def diagnose() -> dict[str, Any]:
    """Return what ``doctor`` prints. ``passed`` says whether every kernel that can run is right."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]
    described = [machine.describe(device) | {"auto": _auto_choice(device)} for device in devices]
    checks = [*_c_checks(), *(check for device in devices for check in _checks(device))]
    return {
        "versions": {
            "capsule-zoo": _version("capsule-zoo"),
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
            "cuda": torch.version.cuda,
        },
        "devices": described,
        "checks": checks,
        "broken_plugins": list(_broken_plugins()),
        "passed": all(check["status"] != "failed" for check in checks),
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _auto_choice(device: torch.device) -> str:
    """Return the backend that would train the original CapsNet's routing layer."""
    try:
        poses, weight, _ = trial.random_problem(_MNIST_LAYER, device, torch.float32)
        return choose_backend("auto", poses, weight.requires_grad_())
    except RuntimeError:  # a GPU that is full or unsupported; its checks say why
        return "none"


def _checks(device: torch.device) -> Iterator[dict[str, Any]]:
    for backend in ("reference", "torch"):
        yield _check(backend, "", device, functools.partial(trial.self_check, backend, device))
    if reason := find_obstacle("triton", device):
        yield _row("triton", "", device, "unavailable", reason)
        return
    dtypes = [torch.float32, torch.float16]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        dtypes.append(torch.bfloat16)
    for dtype in dtypes:
        measure = functools.partial(trial.self_check, "triton", device, dtype)
        yield _check("triton", str(dtype).removeprefix("torch."), device, measure, dtype)


def _c_checks() -> list[dict[str, Any]]:
    cpu, rows = torch.device("cpu"), []
    for kernel, instruction_sets, measure, reason in (
        (
            "native",
            native.INSTRUCTION_SETS,
            lambda: trial.self_check("native", cpu),
            native.missing,
        ),
        ("convolution", convolution.INSTRUCTION_SETS, _convolution_error, convolution.missing),
    ):
        if reason:
            rows.append(_row(kernel, "", cpu, "unavailable", reason))
            continue
        for name in instruction_sets:
            with native.forcing(name):
                rows.append(_check(kernel, name, cpu, measure))
    return rows


def _check(
    kernel: str,
    variant: str,
    device: torch.device,
    measure: Callable[[], float],
    dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    try:
        error = measure()
    except Exception as failure:  # drivers and compilers each raise their own types
        return _row(kernel, variant, device, "failed", f"{type(failure).__name__}: {failure}")
    status = "passed" if error <= trial.tolerance(device, dtype) else "failed"
    return _row(kernel, variant, device, status, f"relative error {error:.0e}")


def _row(
    kernel: str, variant: str, device: torch.device, status: str, detail: str
) -> dict[str, Any]:
    where = str(device)
    return {
        "kernel": kernel,
        "variant": variant,
        "device": where,
        "status": status,
        "detail": detail,
    }


def _convolution_error() -> float:
    generator = torch.Generator().manual_seed(0)
    # Whole numbers sum exactly, so rounding cannot move an output across the ReLU's corner.
    images, weight, bias = (
        torch.randn(shape, generator=generator).round()
        for shape in ((3, 5, 21, 20), (27, 5, 9, 9), (27,))
    )

    def results(convolve: Callable[..., Tensor], dtype: torch.dtype, first: int) -> list[Tensor]:
        leaves = [tensor.to(dtype, copy=True) for tensor in (images, weight, bias)]
        wanted = [leaf.requires_grad_() for leaf in leaves[first:]]
        output = convolve(*leaves, 2, [0, 0])
        return [output, *torch.autograd.grad(output.square().sum(), wanted)]

    # The fused kernel's backward pass serves only images that need no gradient.
    fast = results(winograd_conv2d, torch.float32, 0) + results(rectified_conv2d, torch.float32, 1)
    exact = results(F.conv2d, torch.float64, 0)
    exact += results(lambda *arguments: F.conv2d(*arguments).relu(), torch.float64, 1)
    return trial.relative_error(fast, exact)


def _broken_plugins() -> Iterator[dict[str, str]]:
    for kind in registry.KINDS:
        for name, entry in registry.entries(kind).items():
            try:
                entry.load()
            except InputError as error:
                yield {"kind": kind, "name": name, "provider": entry.provider, "error": str(error)}
