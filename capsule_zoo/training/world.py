"""The processes that share a job, and what they do together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch import distributed as dist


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

    def send_to_main(self, values: NDArray[np.float32]) -> None:
        """Wait until the main process has taken these values with ``receive_from``."""
        dist.send(torch.from_numpy(values).contiguous(), 0)

    def receive_from(self, rank: int, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return the next values that this process sends."""
        values = torch.empty(shape, dtype=torch.float32)
        dist.recv(values, rank)
        return values.numpy()

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Let the main process go through the block before the others, as downloads must."""
        if not self.is_main:
            self.largest(0)
        yield
        if self.is_main:
            self.largest(0)
