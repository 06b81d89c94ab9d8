"""Large buffers that are kept from one training step to the next.

The C library gives every large block back to the system, which must then fault and zero it again
page by page. For the original CapsNet that costs as much as the first convolution, and at small
batches as much as the sweep's gradients.
"""

import contextlib
import itertools
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

MIN_BYTES = 1 << 19
MAX_IDLE_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20
_NO_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")

# Oldest first. There is no lock, because a block can come back in the middle of any statement,
# when the garbage collector runs. Whoever pops a key owns its block.
_idle: dict[tuple[int, int], mmap.mmap] = {}
_serial = itertools.count()
# Each block in use, by the id of the reference that watches it. Small batches would feel the
# cost of weakref.finalize.
_lent: dict[int, tuple[weakref.ref[memoryview], mmap.mmap]] = {}


def floats(count: int) -> Tensor:
    """Return an uninitialised float32 vector, whose memory is reused once nothing refers to it."""
    if 4 * count < MIN_BYTES:
        return _NO_FLOATS.new_empty(count)
    block = _take(math.ceil(4 * count / _HUGE_PAGE) * _HUGE_PAGE)
    # The storage holds this view, and so outlives every tensor and array that shares the memory.
    view = memoryview(block)
    watcher = weakref.ref(view, _keep)
    _lent[id(watcher)] = watcher, block
    return torch.frombuffer(view, dtype=torch.float32, count=count)


def empty(shape: Sequence[int], layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Return the same in any shape. It is no view, so autograd may keep it as a gradient."""
    count = math.prod(shape)
    if 4 * count < MIN_BYTES and layout is torch.contiguous_format:
        return _NO_FLOATS.new_empty(tuple(shape))
    return floats(count).resize_(tuple(shape), memory_format=layout)


def release() -> None:
    """Give the idle buffers back to the system."""
    _idle.clear()


def _take(size: int) -> mmap.mmap:
    for key in reversed(_idle.copy()):
        if key[0] == size and (block := _idle.pop(key, None)) is not None:
            return block
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size >> 20} MiB for a kernel.") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every one
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(watcher: weakref.ref[memoryview]) -> None:
    _, block = _lent.pop(id(watcher))
    if (size := len(block)) > MAX_IDLE_BYTES:
        return
    _idle[size, next(_serial)] = block
    total = 0
    for key in reversed(_idle.copy()):
        total += key[0]
        if total > MAX_IDLE_BYTES:
            _idle.pop(key, None)
