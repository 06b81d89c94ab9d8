"""Choosing the device, and seeding it by the step, so that a checkpoint needs no generator."""

import hashlib
from contextlib import AbstractContextManager

import torch

from capsule_zoo._base.errors import InputError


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
    """Seed the default generators of the CPU and ``device`` from ``key``."""
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Leave the caller's generators as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
