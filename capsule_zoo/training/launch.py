"""Starting or joining the processes of a job: ``--devices N`` here, or those of ``torchrun``."""

import json
import logging
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

from capsule_zoo._base.errors import InputError, RunError, logger
from capsule_zoo.kernels.arithmetic import full_float32, repeatable
from capsule_zoo.registry import LOCAL
from capsule_zoo.training.world import World, choose_device

# The others wait this long while the main process downloads, audits or refines a large scene.
_PATIENCE = timedelta(hours=2)
_MEETING = "CAPSULE_ZOO_MEETING"

Workers = Sequence[subprocess.Popen[bytes]]


@contextmanager
def join_processes(device: str, devices: int | None, job: partial[Any]) -> Iterator[World]:
    """Yield this process's world.

    With ``devices`` above 1 it becomes the main one of that many, and the others call ``job``: a
    module's function, with arguments that JSON holds. With None it joins the job that started it,
    if one did. With 1 it works alone.
    """
    if devices is not None and devices < 1:
        raise InputError(f"--devices must be at least 1, but got {devices}.")
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    with ExitStack() as stack:
        if size > 1 and devices != 1:
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            place = choose_device(device, processes=local_size, local_rank=local_rank)
            world = World(place, int(os.environ["RANK"]), size)
            stack.enter_context(_form_group(world, os.environ.get(_MEETING)))
        elif devices is not None and devices > 1:
            world = World(choose_device(device, processes=devices), 0, devices)
            meeting, workers = stack.enter_context(_start_workers(devices, job))
            stack.enter_context(_form_group(world, meeting))
            stack.enter_context(_watch_workers(workers))
        else:
            world = World(choose_device(device))
        if world.device.type == "cuda":
            stack.enter_context(torch.cuda.device(world.device))
        with full_float32(), repeatable(world.device):
            yield world


def require_shareable(config: Mapping[str, Any]) -> None:
    """Refuse a run whose components the workers of ``--devices`` could not import."""
    for kind, provider in config["providers"].items():
        if provider["distribution"] == LOCAL:
            raise InputError(
                f"The {kind} '{provider['name']}' exists in this process alone. Install it as a "
                "plugin, or leave out --devices."
            )


def is_main_process() -> bool:
    """Whether this process should print: the only one, or rank 0 under ``torchrun``."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


@contextmanager
def _form_group(world: World, meeting: str | None) -> Iterator[None]:
    owned, level = not dist.is_initialized(), logger.level
    if meeting is not None:
        Path(meeting, f"ready-{world.rank}").touch()
    if owned:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo",
            store=dist.FileStore(str(Path(meeting, "store")), world.size) if meeting else None,
            rank=world.rank,
            world_size=world.size,
            timeout=_PATIENCE,
        )
    if not world.is_main:
        logger.setLevel(logging.ERROR)
    finished = False
    try:
        yield
        world.largest(0)
        finished = True
    except RuntimeError as error:
        lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if not lost or isinstance(error, RunError):
            raise
        notes = " ".join(getattr(error, "__notes__", ()))
        raise RunError(f"Another process of this job died or lost contact. {notes}") from error
    finally:
        logger.setLevel(level)
        if owned:
            if not finished:
                _abort_messages()
            # Gloo's threads need the GIL to free the last message's tensors, and cannot be awaited.
            # Going on at once can deadlock the group's destructor, or abort the interpreter's exit.
            time.sleep(0.2)
            dist.destroy_process_group()


def _abort_messages() -> None:
    """NCCL cannot tell that a peer is gone. It waits for it, even when the group is destroyed."""
    if dist.group.WORLD is not None:
        dist.group.WORLD.abort()


@contextmanager
def _watch_workers(workers: Workers) -> Iterator[None]:
    """Free this process from any message that a dead worker will never answer."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            if any(worker.poll() for worker in workers):
                _abort_messages()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _exit_with_main_process() -> None:
    os.read(sys.stdin.fileno(), 1)  # It writes nothing, and its death closes the pipe.
    os._exit(1)


@contextmanager
def _start_workers(size: int, job: partial[Any]) -> Iterator[tuple[str, Workers]]:
    """Start ranks 1 and up on this machine. Yield the folder in which all meet, and them."""
    threads = torch.get_num_threads()
    share = max(1, threads // size)
    with tempfile.TemporaryDirectory(prefix="capsule-zoo-") as meeting, ExitStack() as stack:
        call_path, log_path = Path(meeting, "job.json"), Path(meeting, "log")
        call = [f"{job.func.__module__}:{job.func.__name__}", job.args, job.keywords]
        call_path.write_text(json.dumps(call, default=os.fspath))
        command = [sys.executable, "-P", "-m", "capsule_zoo.training.launch", str(call_path)]
        log = stack.enter_context(log_path.open("ab"))
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": share}
        workers = []
        for rank in range(1, size):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank, _MEETING: meeting}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            # In a session of its own, a worker leaves Ctrl-C to the main process.
            worker = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(share)
        try:
            while len(list(Path(meeting).glob("ready-*"))) < len(workers):
                if any(worker.poll() is not None for worker in workers):
                    raise RunError("A worker process could not start.")
                time.sleep(0.05)
            yield meeting, workers
        except RunError as error:
            said = log_path.read_text(errors="replace").strip().splitlines()
            if said and any(worker.poll() for worker in workers):
                raise RunError(f"{error}\nA worker's last words: {said[-1]}") from error
            raise


if __name__ == "__main__":  # Ranks 1 and up of --devices N make the main process's call.
    threading.Thread(target=_exit_with_main_process, daemon=True).start()
    name, positional, keywords = json.loads(Path(sys.argv[1]).read_text())
    pkgutil.resolve_name(name)(*positional, **keywords)
