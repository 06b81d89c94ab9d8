"""The C kernels of ``csrc/``, on tensors."""

import ctypes
import functools
import importlib
import os
from collections import deque
from typing import Any

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo.kernels import buffers
from capsule_zoo.kernels.normalisers import NORMALISERS

ISA_VARIABLE = "CAPSULE_ZOO_ISA"
MAX_PASSES = 4
# Beyond this many floats a pass, the backward pass forms the votes again and saves the memory.
MAX_COEFFICIENTS = 1 << 23
_CPU = torch.device("cpu")


def load_extension(package: str) -> tuple[Any, tuple[str, ...], str]:
    """Return a package's C module, its instruction sets here, fastest first, and any obstacle."""
    try:
        module = importlib.import_module(f"{package}._native")
    except ImportError as error:
        next_step = "To build it, install GCC or Clang and reinstall capsule-zoo"
        return None, (), f"the C kernel is not built ({error}). {next_step}"
    names = tuple(filter(module.supports, ("avx512", "avx2", "portable")))
    return module, names, "" if names else "it needs an x86 processor with AVX2"


_extension, INSTRUCTION_SETS, missing = load_extension("capsule_zoo.kernels")


def _find_thread_pool() -> int:
    """Return the address of the function that runs a job on torch's own OpenMP threads, or 0.

    A second pool would fight torch's for the cores. GNU, LLVM and Intel OpenMP all export this
    function, and a lookup through torch's library finds the copy that torch uses.
    """
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


thread_pool = _find_thread_pool()


def _leave_thread_pool() -> None:
    # A forked process inherits the pool but not its threads, and would wait for them for ever.
    global thread_pool
    thread_pool = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_thread_pool)


def threads() -> int:
    """Return the number of threads that the kernels may use."""
    return torch.get_num_threads() if thread_pool else 1


def instruction_set() -> str:
    """Return the instruction set in use: the best one, unless ``CAPSULE_ZOO_ISA`` names another."""
    name = os.environ.get(ISA_VARIABLE) or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise InputError(
            f"{ISA_VARIABLE}={name} is not an instruction set of this processor. "
            f"{choices(name, INSTRUCTION_SETS)}"
        )
    return name


def team() -> tuple[str, int, int]:
    """Return where a kernel is to run: its first argument."""
    return instruction_set(), threads(), thread_pool


@functools.lru_cache(256)
def find_kept(instruction_set: str, sizes: tuple[int, ...]) -> tuple[bool, int]:
    """Return whether a sweep keeps its votes, and the floats in one pass's coefficients."""
    return _extension.keeps((instruction_set, 1, 0), sizes)


def call(kernel: str, *arguments: object) -> None:
    """Run a function of ``csrc/module.c``. A tensor goes as its address and size, None as empty."""
    alive, given = [], list(arguments)  # any converted copy must outlive the call
    for place, value in enumerate(arguments):
        if value is None:
            given[place] = 0, 0
        elif type(value) is not tuple and isinstance(value, Tensor):
            alive.append(array := as_floats(value))
            given[place] = array.data_ptr(), array.numel()
    getattr(_extension, kernel)(*given)


class NativeKernels:
    """The two kernels that ``operators.py`` describes, for one pair of poses and weights."""

    def __init__(self, poses: Tensor, weight: Tensor) -> None:
        if _extension is None:
            raise InputError(f"The native backend cannot run: {missing}.")
        self._instruction_set = instruction_set()
        self._sizes = (poses.shape[0], *weight.shape)
        kept, self._coefficients_size = find_kept(self._instruction_set, self._sizes)
        self._votes = poses.new_empty(self._sizes[:4], dtype=torch.float32) if kept else None
        self._votes_filled = False
        # The normaliser, V and g of the latest sums of dV, with the coefficients that they left.
        self._latest: deque[tuple[str, Tensor, Tensor]] = deque(maxlen=MAX_PASSES)

    def sum_votes(self, poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str) -> Tensor:
        sums = torch.empty(*operands.shape[1:], dtype=torch.float32, device=_CPU)
        keeps = 0 < self._coefficients_size <= MAX_COEFFICIENTS and operands.shape[0] == 2
        kept = [buffers.floats(self._coefficients_size)] if keeps else []
        arguments = operands.shape[0], *_pad(kept), operands, sums
        self._run("sum_votes", normaliser, poses, weight, *arguments)
        self._latest.extend((normaliser, operands, coefficients) for coefficients in kept)
        return sums

    def gradients(
        self, poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str
    ) -> tuple[Tensor, Tensor]:
        found = buffers.empty(poses.shape), buffers.empty(weight.shape)
        arguments = operands.shape[0], *_pad(self._take(normaliser, operands)), operands, *found
        self._run("gradients", normaliser, poses, weight, *arguments)
        return found

    def _take(self, normaliser: str, operands: Tensor) -> list[Tensor]:
        """Return the coefficients of each pass, or none unless all of them were kept."""
        if not self._latest:
            return []
        passes, self._latest = self._latest, deque(maxlen=MAX_PASSES)
        found: list[Tensor] = []
        for start in range(0, len(operands) - 1, 2):
            pair = operands[start : start + 2]
            same = [kept for name, own, kept in passes if name == normaliser and own.equal(pair)]
            if not same or len(found) == MAX_PASSES:
                return []
            found.append(same[0])
        return found

    def _run(self, kernel: str, normaliser: str, *arguments: object) -> None:
        where = self._instruction_set, threads(), thread_pool
        common = self._sizes, NORMALISERS.index(normaliser), self._votes_filled, self._votes
        call(kernel, where, *common, *arguments)
        self._votes_filled = True


def _pad(kept: list[Tensor]) -> list[Tensor | None]:
    return [*kept, *[None] * (MAX_PASSES - len(kept))]


def as_floats(tensor: Tensor) -> Tensor:
    """Return the tensor as plain contiguous float32 in main memory."""
    if not tensor.is_cpu:
        raise InputError(f"The native backend runs on the CPU, and was given {tensor.device}.")
    if tensor.dtype == torch.float32 and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.float().resolve_neg().contiguous()
