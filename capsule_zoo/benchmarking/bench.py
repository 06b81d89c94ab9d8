"""Measuring every backend beside a plain baseline, in one run."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from capsule_zoo._base.errors import InputError, RunError, choices, notice
from capsule_zoo._base.memory import total_memory
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.benchmarking import cases, meters
from capsule_zoo.benchmarking.cases import BASELINE, COMPILED, Case
from capsule_zoo.kernels import trial
from capsule_zoo.kernels.arithmetic import full_float32, repeatable
from capsule_zoo.kernels.backends import find_obstacle, require_backend
from capsule_zoo.registry import canonical, list_components
from capsule_zoo.training.world import choose_device, own_randomness


class _Suite(NamedTuple):
    make_case: Callable[[str, int, torch.device], Case]
    list_names: Callable[[], Iterable[str]]
    batches: Sequence[int]


_SUITES = {
    "layer": _Suite(cases.layer_case, lambda: cases.LAYERS, (1, 16, 128)),
    "routing": _Suite(cases.routing_case, partial(list_components, "routing"), (32,)),
    "model": _Suite(cases.model_case, partial(list_components, "model"), (16,)),
    "step": _Suite(partial(cases.model_case, einsum=True), lambda: cases.MODELS, (128,)),
    "convolution": _Suite(cases.convolution_case, lambda: cases.CONVOLUTIONS, (1, 16, 128)),
}
_TIMES = ("forward_ms", "training_ms", "training_ms_range")
_FIELDS = ("ran_on", *_TIMES, "peak_mb", "speedup", "over_compiled", "gemm_share", "skipped")


def bench(
    suite: str = "layer",
    *,
    names: Sequence[str] = (),
    batches: Sequence[int] = (),
    backends: Sequence[str] = (),
    baseline: bool = True,
    compiled: bool = False,
    rounds: int = 3,
    device: str = "auto",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Return the machine's description, and a row of figures for each case, batch and backend."""
    if suite not in _SUITES:
        raise InputError(f"Unknown benchmark '{suite}'. {choices(suite, _SUITES)}")
    chosen = _SUITES[suite]
    usual_names = list(chosen.list_names())
    for name in names:
        if suite != "layer" and canonical(name) not in usual_names:
            raise InputError(f"--case {name}: no such {suite}. {choices(name, usual_names)}")
    if min([rounds, *batches]) < 1:
        raise InputError(f"{'--rounds' if rounds < 1 else '--batch'} must be at least 1.")
    where = choose_device(device)
    contenders = [BASELINE] * baseline + [COMPILED] * compiled
    contenders += _choose_backends(suite, backends, where)
    rows: list[dict[str, Any]] = []
    with own_randomness(where), full_float32(), repeatable(where):
        torch.manual_seed(0)
        jobs = []
        wanted = [canonical(name) for name in names] or usual_names
        for name, batch in itertools.product(wanted, batches or chosen.batches):
            try:
                jobs.append((name, batch, chosen.make_case(name, batch, where)))
            except InputError as error:
                if names:
                    raise
                notice(f"{name} is left out. {error}")
        rate = meters.gemm_rate(where)
        for done, (name, batch, case) in enumerate(jobs):
            progress("Measuring", done, len(jobs), f"{name}, batch {batch}")
            about = {"case": name, "shape": case.shape, "batch": batch}
            rows += [about | row for row in _measure(name, case, contenders, where, rounds, rate)]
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
    name: str, case: Case, backends: Sequence[str], device: torch.device, rounds: int, rate: float
) -> list[dict[str, Any]]:
    rows: dict[str, Any] = {each: {"backend": each} | dict.fromkeys(_FIELDS) for each in backends}
    # On a CPU, running out of memory ends the process instead of raising.
    room = (total_memory() if device.type == "cpu" else None) or math.inf
    if COMPILED in backends:
        torch.compiler.reset()  # After a few cases it would give up, and run the code uncompiled.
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
        except RuntimeError as error:
            if backend != COMPILED:
                raise
            row["skipped"] = "torch.compile failed: " + str(error).strip().partition("\n")[0]
        else:
            used = {layer.backend_used for layer in contender.layers}
            row["ran_on"] = "+".join(sorted(used)) or None
            peak = meters.peak_bytes(contender.training, device)
            row["peak_mb"], ready[backend] = peak and peak / 1e6, contender
    _require_agreement(name, results)

    forward = meters.time_in_turns([each.forward for each in ready.values()], device, rounds)
    training = meters.time_in_turns([each.training for each in ready.values()], device, rounds)
    for backend, forward_times, times in zip(ready, forward, training, strict=True):
        row = rows[backend]
        row["forward_ms"], row["training_ms"] = 1e3 * median(forward_times), 1e3 * median(times)
        row["training_ms_range"] = [1e3 * min(times), 1e3 * max(times)]
        row["gemm_share"] = case.flops and case.flops / median(times) / rate
        if BASELINE in ready:
            row["speedup"] = rows[BASELINE]["training_ms"] / row["training_ms"]
        if COMPILED in ready and backend not in (BASELINE, COMPILED):
            row["over_compiled"] = rows[COMPILED]["training_ms"] / row["training_ms"]
    return list(rows.values())


def _require_agreement(name: str, results: dict[str, torch.Tensor]) -> None:
    """A time means nothing unless the answer is right."""
    for first, other in itertools.product(list(results)[:1], results):
        error = trial.relative_error([results[other]], [results[first]])
        if not error <= trial.AGREEMENT:
            raise RunError(
                f"On {name}, {other} differs from {first} by {error:.1e} of the result's "
                "size. Run `capsule-zoo doctor`."
            )
