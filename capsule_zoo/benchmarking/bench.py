"""Measuring every backend beside a plain baseline, in one run."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError, RunError, choices
from capsule_zoo._base.memory import total_memory
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.benchmarking import cases, machine, meters
from capsule_zoo.benchmarking.cases import BASELINE, Case, Contender
from capsule_zoo.kernels import backends as selection
from capsule_zoo.kernels import trial
from capsule_zoo.training.devices import choose_device

# How to make a case, the usual cases, and the usual batch sizes.
_SUITES = {
    "layer": (cases.layer_case, cases.LAYERS, (1, 16, 128)),
    "step": (cases.step_case, cases.MODELS, (128,)),
    "convolution": (cases.convolution_case, tuple(cases.CONVOLUTIONS), (1, 16, 128)),
}
_FIGURES = ("forward_ms", "training_ms", "training_ms_range", "peak_mb", "speedup", "gemm_share")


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
    for flag, value in [*(("--batch", batch) for batch in batches), ("--rounds", rounds)]:
        if value < 1:
            raise InputError(f"{flag} must be at least 1, but got {value}.")
    where = choose_device(device)
    contenders = [BASELINE] * baseline + _backends(suite, backends, where)
    make, usual_names, usual_batches = _SUITES[suite]
    with torch.random.fork_rng([where] if where.type == "cuda" else []):
        planned = [
            make(name, batch, where)
            for name in names or usual_names
            for batch in batches or usual_batches
        ]
        rows: list[dict[str, Any]] = []
        for done, case in enumerate(planned):
            progress("Measuring", done, len(planned), f"{case.name}, batch {case.batch}")
            rows += _measure(case, contenders, where, rounds)
    rate = meters.gemm_rate(where)
    for row in rows:
        if flops := row.pop("flops", None):
            row["gemm_share"] = flops / (row["training_ms"] / 1e3) / rate
    about = machine.describe(where) | {"gemm_gflops": rate / 1e9}
    return {"benchmark": suite, "machine": about, "rows": rows}


def _backends(suite: str, named: Sequence[str], device: torch.device) -> list[str]:
    if named and suite == "convolution":
        raise InputError("--backend chooses where routing runs. Leave it out for a convolution.")
    for backend in named or ["auto"]:
        selection.require_backend(backend, device)
    if named or suite != "layer":
        return list(dict.fromkeys(named or ["auto"]))
    fused = "triton" if device.type == "cuda" else "native"
    return ["reference", "torch", *([] if selection.find_obstacle(fused, device) else [fused])]


def _measure(
    case: Case, backends: Sequence[str], device: torch.device, rounds: int
) -> list[dict[str, Any]]:
    about = {"case": case.name, "shape": case.shape, "batch": case.batch}
    rows: dict[str, dict[str, Any]] = {
        backend: {**about, "backend": backend, **dict.fromkeys(_FIGURES), "skipped": None}
        for backend in backends
    }
    ready: dict[str, Contender] = {}
    results: dict[str, Tensor] = {}
    for backend, row in rows.items():
        try:
            _require_room(case, backend, device)
            contender = case.build(backend)
            results[backend] = contender.forward()
            contender.training()
        except (MemoryError, torch.OutOfMemoryError):
            row["skipped"] = "too large for memory"
        except InputError as refusal:
            row["skipped"] = str(refusal)
        else:
            peak = meters.peak_bytes(contender.training, device)
            row["peak_mb"] = None if peak is None else peak / 1e6
            ready[backend] = contender
    _require_agreement(case, results, device)

    forward = meters.interleaved([each.forward for each in ready.values()], device, rounds)
    training = meters.interleaved([each.training for each in ready.values()], device, rounds)
    for backend, forward_times, times in zip(ready, forward, training, strict=True):
        row = rows[backend]
        row["forward_ms"] = 1e3 * statistics.median(forward_times)
        row["training_ms"] = 1e3 * statistics.median(times)
        row["training_ms_range"] = [1e3 * min(times), 1e3 * max(times)]
        row["flops"] = case.flops
        if BASELINE in ready:
            row["speedup"] = rows[BASELINE]["training_ms"] / row["training_ms"]
    return list(rows.values())


def _require_room(case: Case, backend: str, device: torch.device) -> None:
    """Refuse in advance on a CPU, where running out ends the process instead of raising."""
    total = total_memory()
    if device.type == "cpu" and total is not None and 4 * case.floats(backend) > total:
        raise MemoryError


def _require_agreement(case: Case, results: dict[str, Tensor], device: torch.device) -> None:
    """A time means nothing unless the answer is right."""
    # cuDNN's convolutions round to TF32 by default.
    limit = trial.tolerance(device, torch.float16 if device.type == "cuda" else torch.float32)
    names = list(results)
    for name in names[1:]:
        error = trial.relative_error([results[name]], [results[names[0]]])
        if not error <= limit:
            raise RunError(
                f"In {case.name} at batch {case.batch}, {name} differs from {names[0]} by "
                f"{error:.1e} of the result's size. Run `capsule-zoo doctor`."
            )
