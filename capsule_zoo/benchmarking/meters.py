"""Time, peak memory, the rate of a large matrix product, and what they were measured on."""

import ctypes
import platform
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from capsule_zoo.kernels import buffers, native
from capsule_zoo.kernels.trial import seconds

Work = Callable[[], object]

_TURN_SECONDS, _TURN_CALLS = 0.2, 10


def time_in_turns(works: Sequence[Work], device: torch.device, rounds: int) -> list[list[float]]:
    """Return each work's times in seconds. They take turns, so a busy spell slows all alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            turn: list[float] = []
            while len(turn) < _TURN_CALLS and sum(turn) < _TURN_SECONDS:
                turn.append(seconds(work, device))
            # A quick work's first call pays for the heap and caches that the one before it left.
            own += turn[1:] or turn
    return times


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """Return how far memory use rises during a call, or None on a system that does not say.

    On a CPU it is the process's resident memory, so that the C kernels' own buffers count.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # Memory that was freed but is still resident would be used again unseen.
    buffers.release()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = int(_read_proc("self/status", "VmHWM").split()[0])
    except (AttributeError, OSError, TypeError, IndexError):
        return None
    work()
    return 1024 * (int(_read_proc("self/status", "VmHWM").split()[0]) - before)


def gemm_rate(device: torch.device) -> float:
    """Return the best float32 FLOP/s of a large matrix product, over the libraries in torch."""
    side = 4096 if device.type == "cuda" else 1024
    matrix = torch.ones(side, side, device=device)
    operands = [matrix]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        operands.append(matrix.to_mkldnn())  # on AMD processors oneDNN can be far ahead of MKL
    best = min(seconds(partial(F.linear, each, each), device) for each in operands * 10)
    return 2 * side**3 / best


def describe_device(device: torch.device) -> dict[str, Any]:
    """Return the device's name, and on a CPU the threads and instruction set that are in use."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name, detail = gpu.name, f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        name = _read_proc("cpuinfo", "model name") or platform.processor() or platform.machine()
        threads = torch.get_num_threads()
        kernels = "no C kernels" if native.missing else native.instruction_set()
        detail = f"{threads} thread{'s' * (threads > 1)}, {kernels}"
        if not native.missing and native.threads() < threads:
            detail += " on one thread, since torch's OpenMP pool is out of reach"
    return {"device": str(device), "torch": str(torch.__version__), "name": name, "detail": detail}


def _read_proc(file: str, field: str) -> str:
    """Return a field of one of Linux's files under /proc, or "" if there is none."""
    path = Path("/proc", file)
    found = path.exists() and re.search(rf"{field}\s*:\s*(.+)", path.read_text())
    return found[1] if found else ""
