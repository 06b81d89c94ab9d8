"""Find out whether capsule-zoo works on a GPU, is right there, and how fast it is.

Each step is a process of its own, so that a crash or a hang costs only that step. As each ends, a
line goes to results.jsonl and its whole output to log.txt. Exits with 1 unless all passed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import capsule_zoo as cz

ROOT = Path(__file__).resolve().parents[1]
COMMAND = (sys.executable, "-m", "capsule_zoo_cli")
CHECK = (sys.executable, ROOT / "benchmarks" / "gpu_checks.py")
GRACE_SECONDS = 15  # for a training to write its checkpoint

# Sabour et al. decay the rate by 0.96 in 2,000 steps, and Gritzman by as much in 20,000.
PAPER_RECIPES = {
    "original-capsnet": {"epochs": 50, "batch_size": 128, "learning_rate": 1e-3, "decay": 0.9905},
    "matrix-capsnet": {"epochs": 10, "batch_size": 64, "learning_rate": 3e-3, "decay": 0.998},
}

Step = tuple[str, list[Any]]


class Phase(NamedTuple):
    """Steps, how many run at once, and their share of the time. What is left over passes on."""

    steps: list[Step]
    at_once: int
    share: float


def list_checks(given: argparse.Namespace, scratch: Path) -> Iterator[Step]:
    """Does it work, and is it right?"""
    tests = (path for path in ROOT.glob("tests/**/*.py") if "mark.gpu" in path.read_text())
    folders = sorted({path.parent for path in tests})
    workers = ["-n", 0 if given.tiny else 6]
    yield "check/doctor", [*COMMAND, "doctor"]
    yield "check/tests", [sys.executable, "-m", "pytest", "-m", "gpu", "-v", *workers, *folders]
    yield "check/routings", [*CHECK, "routings", given.device]
    train = ["train", "--frontend", "conv3d", "--data", "indian-pines", "--out", scratch / "scene"]
    short = ["--epochs", 1, "--split", "per-class:3", "--inductive"] * given.tiny
    yield "check/train", [*COMMAND, *train, *short, "--device", given.device]
    yield "check/build", [*COMMAND, "build", "original-capsnet", "--device", given.device]
    for model in given.model or cz.list_components("model"):
        yield f"check/{model}", [*CHECK, "workflows", given.device, model]


def list_timings(given: argparse.Namespace) -> Iterator[Step]:
    """Is it fast?"""
    device, batches = ["--device", given.device], [2] if given.tiny else [128, 1024]
    for what in ("layer", "step", "memory") if given.baseline else ():
        for batch in batches:
            script = [sys.executable, given.baseline, what, "--batch", batch, *device]
            yield f"time/baseline-{what}-{batch}", script
    yield "time/launches", [*CHECK, "launches", given.device, batches[0]]
    bench = [*COMMAND, "bench", *device, "--json", "--rounds", 1 if given.tiny else 3]
    sizes = [word for batch in batches for word in ("--batch", batch)]
    models = [word for model in given.model for word in ("--case", model)]
    yield "time/bench-layer", [*bench, "layer", "--case", "mnist", *sizes]
    yield "time/bench-routing", [*bench, "routing", *sizes[:2]]
    yield "time/bench-model", [*bench, "model", *models, *sizes[:2]]
    if not given.tiny:
        routings = ["--case", "dynamic", "--case", "em"]
        yield "time/bench-compiled", [*bench, "routing", *routings, *sizes[:2], "--compile"]


def list_trainings(given: argparse.Namespace) -> Iterator[Step]:
    """The papers' models on MNIST. One that runs out of time goes on at the next call."""
    data = ["--data", "mnist", "--data-dir", given.mnist]
    if given.tiny:
        data = ["--data", "digits", "--split", "per-class:2"]
    for model, recipe in PAPER_RECIPES.items() if given.mnist or given.tiny else ():
        run = given.runs / model
        settings = recipe | {"schedule": "exponential"} | ({"epochs": 1} if given.tiny else {})
        options = [word for key in settings for word in ("--set", f"train.{key}={settings[key]}")]
        begin = ["--model", model, *data, *options, "--out", run]
        how = ["--resume", run] if (run / "config.yaml").exists() else begin
        yield f"paper/{model}", [*COMMAND, "train", *how, "--device", given.device, "--json"]


def run_step(command: list[Any], deadline: float, threads: int) -> tuple[str, str, str]:
    """Return how it ended, and what it printed and complained of, even if it had to be stopped."""
    if time.monotonic() >= deadline:
        return "not started", "", ""
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=errors,
            process_group=0,
        )
        try:
            status = "failed" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


def record_step(
    step: Step, deadline: float, threads: int, out: Path, writing: threading.Lock
) -> str:
    """Run a step, write down its result, and return how it ended."""
    (name, command), started = step, time.monotonic()
    status, output, errors = run_step(command, deadline, threads)
    row = {"step": name, "status": status, "seconds": round(time.monotonic() - started, 1)}
    try:
        row["result"] = json.loads(output)
    except json.JSONDecodeError:
        row["last_lines"] = (output if status == "passed" else output + errors).splitlines()[-12:]
    with writing, (out / "results.jsonl").open("a") as results, (out / "log.txt").open("a") as log:
        results.write(json.dumps(row) + "\n")
        log.write(f"===== {name}: {status}\n$ {' '.join(map(str, command))}\n{output}{errors}\n")
        print(f"{name:32}{status:14}{row['seconds']:6} s", flush=True)
    return status


def read_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=path, default="results/gpu", help="the folder for the two files")
    add("--runs", type=path, default="runs/gpu", help="the folder for the trainings on MNIST")
    add("--mnist", type=path, help="a folder of MNIST's files; without it, nothing trains on MNIST")
    add("--baseline", type=path, help="a script to run as: layer|step|memory --batch N --device D")
    add("--device", default="cuda")
    add("--minutes", type=float, default=8.5, help="for all steps together")
    add("--only", action="append", default=[], help="steps whose names begin so, such as check")
    add("--model", action="append", default=[], help="check and time only this model")
    add("--tiny", action="store_true", help="try this script itself, with next to no work")
    return parser.parse_args()


def main() -> None:
    given = read_arguments()
    end = time.monotonic() + 60 * given.minutes
    given.out.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    statuses: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:

        def select(steps: Iterator[Step]) -> list[Step]:
            return [step for step in steps if step[0].startswith(tuple(given.only or [""]))]

        phases = [
            Phase(select(list_checks(given, Path(scratch))), max(1, cores // 2), 0.5),
            Phase(select(list_timings(given)), 1, 0.35),
            Phase(select(list_trainings(given)), min(2, cores), 0.15),
        ]
        phases = [phase for phase in phases if phase.steps]
        if not phases:
            raise SystemExit("--only names no step. Use check, time, or paper with --mnist.")
        for done, phase in enumerate(phases):
            part = phase.share / sum(later.share for later in phases[done:])
            record = partial(
                record_step,
                deadline=time.monotonic() + part * (end - time.monotonic()),
                threads=cores // phase.at_once,
                out=given.out,
                writing=threading.Lock(),
            )
            with ThreadPoolExecutor(phase.at_once) as pool:
                statuses += pool.map(record, phase.steps)
    print(f"{statuses.count('passed')} of {len(statuses)} steps passed. See {given.out}.")
    sys.exit(set(statuses) != {"passed"})


if __name__ == "__main__":
    main()
