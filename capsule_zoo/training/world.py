"""Where a job runs: this process's device and its random generators, and the other processes."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from capsule_zoo._base.errors import InputError


@dataclass(frozen=True)
class World:
    """This process's place in the job. With one process every method is free."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """Return the sum of ``values`` over the processes."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def largest(self, value: int) -> int:
        """Return the largest ``value`` of any process. It travels by CPU, so no GPU waits."""
        if self.size == 1:
            return value
        holder = torch.tensor(value)
        dist.all_reduce(holder, dist.ReduceOp.MAX)
        return int(holder)

    def copy_from_main(self, module: nn.Module) -> None:
        """Give every process the main one's parameters and buffers."""
        if self.size > 1:
            for tensor in module.state_dict().values():
                dense = tensor.contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)

    def text_from_main(self, text: str) -> str:
        """Return the main process's ``text``."""
        holder = [text]
        if self.size > 1:
            dist.broadcast_object_list(holder, 0, device=torch.device("cpu"))
        return holder[0]

    def send_to_main(self, value: object) -> None:
        """Wait until the main process has taken this with ``receive_from``."""
        dist.send_object_list([value], 0, device=torch.device("cpu"))

    def receive_from(self, rank: int) -> Any:
        """Return the next value that this process sends."""
        holder = [None]
        dist.recv_object_list(holder, rank, device=torch.device("cpu"))
        return holder[0]

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Let the main process go through the block before the others, as downloads must."""
        if not self.is_main:
            self.largest(0)
        yield
        if self.is_main:
            self.largest(0)


def choose_device(name: str, *, processes: int = 1, local_rank: int = 0) -> torch.device:
    """Return the device for one of this machine's ``processes``; "auto" prefers CUDA."""
    spelling = str(name).strip().lower()
    if spelling == "auto":
        spelling = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = spelling.partition(":")
    if spelling == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdigit()):
        raise InputError(f"--device {name}: not a device. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        built = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"--device {name}: PyTorch {built} here. Use --device cpu or auto.")
    first, count = int(index or 0), torch.cuda.device_count()
    if first + processes > count:
        raise InputError(
            f"--device {name} with {processes} process(es) needs {first + processes} GPUs, and "
            f"this machine has {count}. Lower --devices, or name another device."
        )
    return torch.device("cuda", first + local_rank)


def reseed(device: torch.device, *key: object) -> None:
    """Seed the CPU and ``device`` from ``key``, so that a checkpoint needs no generator."""
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Leave the caller's generators as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
