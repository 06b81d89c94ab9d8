"""Refusing an allocation that cannot fit, by name and before it is tried."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from capsule_zoo._base.errors import InputError

if TYPE_CHECKING:
    import torch

TRAINING_BYTES = 16
"""For each weight: itself, its gradient and two Adam moments, in float32."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int | None:
    """Return the bytes of memory that this process may have, if it can be told."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    with suppress(ImportError, OSError):
        import resource

        # What ``ulimit -v`` and ``ulimit -d`` leave.
        pages = Path("/proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - int(used) * resource.getpagesize())
    return min(limits, default=None)


def require_memory(
    size: int, what: str, next_step: str, *, device: "torch.device | None" = None
) -> None:
    """Refuse ``what`` if its ``size`` bytes exceed the memory of the machine, or of a GPU."""
    total = total_memory()
    if device is not None and device.type == "cuda":
        import torch

        total = torch.cuda.get_device_properties(device).total_memory
    if total is not None and size > total:
        raise InputError(
            f"{what} is too large for memory: it needs {size / 1e9:,.1f} GB, and there are "
            f"{total / 1e9:,.1f} GB. {next_step}"
        )


def measure_sample_bytes(
    network: "torch.nn.Module", inputs: "torch.Tensor", labels: "torch.Tensor"
) -> int:
    """Return the bytes that each further sample of a batch keeps for the backward pass."""
    import torch

    def measure_batch(copies: int) -> int:
        storages = set()
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: storages.add(tensor.untyped_storage()), lambda _: inputs
            ),
        ):
            network(torch.cat([inputs] * copies), torch.cat([labels] * copies))
        return sum(storage.nbytes() for storage in storages)

    return (measure_batch(2) - measure_batch(1)) // len(inputs)
