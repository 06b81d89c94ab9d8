"""torch's global switches that decide how a result is rounded, and whether it repeats."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

# From torch 2.9 each kind of operation has a precision of its own, beside the older switches.
_OPERATIONS: list[Any] = []
if hasattr(cuda.matmul, "fp32_precision"):
    _OPERATIONS = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]  # type: ignore[attr-defined]


def allows_tf32() -> bool:
    """Say whether the user lets torch round a GPU's float32 matrix products to TF32."""
    return bool(cuda.matmul.fp32_precision == "tf32" if _OPERATIONS else cuda.matmul.allow_tf32)


@contextmanager
def full_float32() -> Iterator[None]:
    """Round no float32 product or convolution to TF32 or bfloat16, as cuDNN does by default."""
    if torch.compiler.is_compiling():  # a compiled graph has one setting, which is its caller's
        yield
        return
    with ExitStack() as undo:
        for operation in _OPERATIONS:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Parts of torch still read the older switches, which is an error once the two sets differ.
        with suppress(RuntimeError):
            _override(undo, cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in _OPERATIONS:
            operation.fp32_precision = "ieee"
        yield


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Make a GPU use deterministic algorithms. torch warns of an operation that has none."""
    with ExitStack() as undo:
        if device.type == "cuda":
            _override(undo, cudnn, "benchmark", False)  # it would choose by the clock
            if not torch.are_deterministic_algorithms_enabled():
                # Filling every new tensor costs a launch, and nothing here reads one unwritten.
                _override(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
                undo.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def _override(undo: ExitStack, holder: object, name: str, value: bool) -> None:
    undo.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)
