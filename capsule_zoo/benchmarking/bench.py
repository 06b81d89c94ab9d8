"""Measuring every backend beside a plain baseline, in one run."""

import itertools
import math
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, RunError, choices
from capsule_zoo._base.memory import total_memory
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.benchmarking import cases, meters
from capsule_zoo.benchmarking.cases import BASELINE, Case
from capsule_zoo.kernels import trial
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.kernels.backends import find_obstacle, require_backend
from capsule_zoo.training.world import choose_device

# How to make a case, the usual cases, and the usual batch sizes.
_SUITES = {
    "layer": (cases.layer_case, cases.LAYERS, (1, 16, 128)),
    "step": (cases.step_case, cases.MODELS, (128,)),
    "convolution": (cases.convolution_case, tuple(cases.CONVOLUTIONS), (1, 16, 128)),
}
_TIMES = ("forward_ms", "training_ms", "training_ms_range")
_FIELDS = (*_TIMES, "peak_mb", "speedup", "gemm_share", "skipped")


@full_float32()
def bench(
    suite: str = "layer",
    *,
    names: Sequence[str] = (),
    batches: Sequence[int] = (),
    backends: Sequence[str] = (),
    baseline: bool = True,
    rounds: int = 3,
    device: str = "auto",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Return the machine's description, and a row of figures for each case, batch and backend."""
    if suite not in _SUITES:
        raise InputError(f"Unknown benchmark '{suite}'. {choices(suite, _SUITES)}")
    make_case, usual_names, usual_batches = _SUITES[suite]
    for name in names:
        if suite != "layer" and name not in usual_names:
            raise InputError(f"--case {name}: no such {suite}. {choices(name, usual_names)}")
    if min([rounds, *batches]) < 1:
        raise InputError(f"{'--rounds' if rounds < 1 else '--batch'} must be at least 1.")
    where = choose_device(device)
    contenders = [BASELINE] * baseline + _choose_backends(suite, backends, where)
    rows: list[dict[str, Any]] = []
    with torch.random.fork_rng([where] if where.type == "cuda" else []):
        wanted = itertools.product(names or usual_names, batches or usual_batches)
        jobs = [(name, batch, make_case(name, batch, where)) for name, batch in wanted]
        rate = meters.gemm_rate(where)
        for done, (name, batch, case) in enumerate(jobs):
            progress("Measuring", done, len(jobs), f"{name}, batch {batch}")
            about = {"case": name, "shape": case.shape, "batch": batch}
            rows += [about | row for row in _measure(case, contenders, where, rounds, rate)]
    machine = meters.describe_device(where) | {"gemm_gflops": rate / 1e9}
    return {"benchmark": suite, "machine": machine, "rows": rows}


def _choose_backends(suite: str, named: Sequence[str], device: torch.device) -> list[str]:
    if named and suite == "convolution":
        raise InputError("--backend chooses where routing runs. Leave it out for a convolution.")
    for backend in named or ["auto"]:
        require_backend(backend, device)
    if named or suite != "layer":
        return list(dict.fromkeys(named or ["auto"]))
    fused = "triton" if device.type == "cuda" else "native"
    return [name for name in ("reference", "torch", fused) if not find_obstacle(name, device)]


def _measure(
    case: Case, backends: Sequence[str], device: torch.device, rounds: int, gemm_rate: float
) -> list[dict[str, Any]]:
    rows: dict[str, Any] = {name: {"backend": name} | dict.fromkeys(_FIELDS) for name in backends}
    # On a CPU, running out of memory ends the process instead of raising.
    room = (total_memory() if device.type == "cpu" else None) or math.inf
    ready, results = {}, {}
    for backend, row in rows.items():
        try:
            stores_votes = backend not in ("native", "auto")
            if 4 * (case.floats + stores_votes * case.stored_votes) > room:
                raise MemoryError
            torch.manual_seed(0)
            contender = case.build(backend)
            results[backend] = contender.forward()
            contender.training()
        except (MemoryError, torch.OutOfMemoryError, InputError) as error:
            row["skipped"] = str(error) if isinstance(error, InputError) else "too large for memory"
        else:
            peak = meters.peak_bytes(contender.training, device)
            row["peak_mb"], ready[backend] = peak and peak / 1e6, contender
    _require_agreement(case, results)

    forward = meters.time_in_turns([each.forward for each in ready.values()], device, rounds)
    training = meters.time_in_turns([each.training for each in ready.values()], device, rounds)
    for backend, forward_times, times in zip(ready, forward, training, strict=True):
        row = rows[backend]
        row["forward_ms"], row["training_ms"] = 1e3 * median(forward_times), 1e3 * median(times)
        row["training_ms_range"] = [1e3 * min(times), 1e3 * max(times)]
        row["gemm_share"] = case.flops and case.flops / median(times) / gemm_rate
        if BASELINE in ready:
            row["speedup"] = rows[BASELINE]["training_ms"] / row["training_ms"]
    return list(rows.values())


def _require_agreement(case: Case, results: dict[str, torch.Tensor]) -> None:
    """A time means nothing unless the answer is right."""
    for first, other in itertools.product(list(results)[:1], results):
        error = trial.relative_error([results[other]], [results[first]])
        if not error <= trial.AGREEMENT:
            raise RunError(
                f"On {case.shape}, {other} differs from {first} by {error:.1e} of the result's "
                "size. Run `capsule-zoo doctor`."
            )
