"""Versions, devices, a self-check of every kernel, and the plugins that fail to load."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError
from capsule_zoo.benchmarking.meters import describe_device
from capsule_zoo.convolution import native as convolution
from capsule_zoo.kernels import choose_backend, native, trial
from capsule_zoo.kernels.backends import find_obstacle
from capsule_zoo.kernels.gaussian import native as gaussian
from capsule_zoo.kernels.gaussian import trial as gaussian_trial
from capsule_zoo.kernels.votes import Votes

_PACKAGES = ("torch", "triton", "numpy", "timm", "h5py", "scikit-learn", "rasterio", "onnxruntime")
_CPU = torch.device("cpu")


def diagnose() -> dict[str, Any]:
    """Return what ``doctor`` prints. ``passed`` says whether every kernel that can run is right."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = [_CPU, *(torch.device("cuda", index) for index in gpus)]
    checks = [*_check_c_kernels(), *(row for device in devices for row in _check_backends(device))]
    versions = {
        name: next((found.version for found in metadata.distributions(name=name)), None)
        for name in (registry.BUILT_IN, *_PACKAGES)
    }
    return {
        "versions": versions | {"python": platform.python_version(), "cuda": torch.version.cuda},
        "devices": [describe_device(each) | {"auto": _ask_auto(each)} for each in devices],
        "checks": checks,
        "broken_plugins": list(_find_broken_plugins()),
        "passed": all(check["status"] != "failed" for check in checks),
    }


def _ask_auto(device: torch.device) -> str:
    """Return the backend that would train the original CapsNet's routing layer."""
    try:
        poses, weight, _ = trial.random_problem((128, 1152, 10, 16, 8), device, torch.float32)
        return choose_backend("auto", Votes(poses, weight))
    except RuntimeError:  # a GPU that is full or unsupported; its checks say why
        return "none"


def _check_backends(device: torch.device) -> Iterator[dict[str, str]]:
    obstacle = find_obstacle("triton", device)
    yield _run_check("reference", "", device)
    yield _run_check("torch", "", device)
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    for name in [""] if obstacle else ["float32", "float16", *["bfloat16"] * has_bfloat16]:
        yield _run_check("triton", name, device, obstacle, getattr(torch, name or "float32"))
    yield _run_check("gaussian", "triton", device, obstacle)


def _check_c_kernels() -> Iterator[dict[str, str]]:
    for kernel, missing, instruction_sets in (
        ("native", native.missing, native.INSTRUCTION_SETS),
        (trial.WHOLE, native.missing, native.INSTRUCTION_SETS),
        ("gaussian", gaussian.missing, native.INSTRUCTION_SETS),
        ("convolution", convolution.missing, convolution.INSTRUCTION_SETS),
    ):
        for name in [""] if missing else instruction_sets:
            with mock.patch.dict(os.environ, {native.ISA_VARIABLE: name}):
                yield _run_check(kernel, name, _CPU, missing)


def _run_check(
    kernel: str, variant: str, device: torch.device, obstacle: str = "", dtype: Any = torch.float32
) -> dict[str, str]:
    row = {"kernel": kernel, "variant": variant, "device": str(device)}
    if obstacle:
        return row | {"status": "unavailable", "detail": obstacle}
    measure: Callable[[], float] = partial(trial.self_check, kernel, device, dtype)
    if kernel == "gaussian":
        backend = "triton" if variant == "triton" else "native"
        measure = partial(gaussian_trial.self_check, backend, device, dtype)
    elif kernel == "convolution":
        measure = _measure_convolution_error
    passed, detail = trial.judge_error(measure, device, dtype)
    return row | {"status": "passed" if passed else "failed", "detail": detail}


def _measure_convolution_error() -> float:
    generator = torch.Generator().manual_seed(0)
    # Whole numbers sum exactly, so rounding cannot move an output across the ReLU's corner.
    shapes = (3, 5, 21, 20), (27, 5, 9, 9), (27,)
    leaves = [torch.randn(shape, generator=generator).round().requires_grad_() for shape in shapes]
    results: tuple[list[torch.Tensor], ...] = [], []
    for relu in (False, True):
        # The fused kernel's backward pass serves only images that need no gradient.
        leaves[0].requires_grad_(not relu)
        plain = F.conv2d(leaves[0].double(), leaves[1].double(), leaves[2].double(), stride=2)
        outputs = convolution.conv2d(*leaves, 2, [0, 0], relu), plain.relu() if relu else plain
        for found, output in zip(results, outputs, strict=True):
            found += [output, *torch.autograd.grad(output.square().sum(), leaves[relu:])]
    return trial.relative_error(*results)


def _find_broken_plugins() -> Iterator[dict[str, str]]:
    for kind in registry.KINDS:
        for name, entry in registry.entries(kind).items():
            try:
                entry.load()
            except InputError as error:
                yield {"kind": kind, "name": name, "provider": entry.provider, "error": str(error)}
