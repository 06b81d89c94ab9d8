"""``compare``: train variants over several seeds on the same splits, and say which differ."""

import json
import shlex
import shutil
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from torch import distributed as dist

from capsule_zoo._base.errors import InputError, RunError, each_notice_once, notice
from capsule_zoo._base.files import StrPath, require_writable, user_path, write_json, write_text
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.registry.config import Sections
from capsule_zoo.runs import folder as files
from capsule_zoo.training.interrupts import advise_on_stop
from capsule_zoo.training.launch import join_processes, require_shareable
from capsule_zoo.training.world import choose_device
from capsule_zoo.workflows.compare import folder as stored
from capsule_zoo.workflows.compare.diagnostics import diagnose_run
from capsule_zoo.workflows.compare.variants import Request, try_variants
from capsule_zoo.workflows.train import run_training

# A process takes a run by making a folder in this one, which holds on network file systems too.
_TICKETS = ".taken"
# A process with no run left waits for the others, however long theirs take.
_PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class ComparisonResult:
    """A comparison's folder, and (in the main process) what its comparison.json holds."""

    folder: Path
    summary: dict[str, Any]


def compare(
    data: StrPath | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    force: bool = False,
    devices: int | None = None,
    progress: Progress = silent,
    **arguments: Any,
) -> ComparisonResult:
    """Train every combination of the varied options, as ``capsule-zoo compare`` does.

    A run that fails raises nothing: its cause is in the summary, and the others go on.

    Args:
        vary: Values by option, such as ``{"routing": [first, second], "train.clip": [0, 1]}``.
            None leaves an option unset. The first combination is the reference.
        seeds: How many seeds each variant gets, counted up from ``seed``; 3 by default.
        out: The folder; by default ``runs/compare-<data>-<n>``. Runs that it holds are reused.
        resume: A comparison to carry on with, whose arguments need not be given again.
        force: Replace the runs that ``out`` holds.
        devices: How many processes share out the runs.
        arguments: Any other argument of ``train``.
    """
    request, folder = Request({}, {}), None if out is None else user_path(out)
    if resume is not None:
        if force or (folder and folder.resolve() != user_path(resume).resolve()):
            raise InputError("--resume carries on in its own folder. Drop --out and --force.")
        folder = user_path(resume)
        request = stored.read_request(folder)
    request = request.updated({"data": data, **arguments}, vary or {}, seeds)
    device = request.list_variants()[0].device
    job = partial(compare, vary=request.vary, seeds=request.seeds, **request.arguments)
    with join_processes(device, devices, job) as world, each_notice_once(), ExitStack() as stack:
        comparison, work = None, ""
        if world.is_main:
            comparison = _begin(stack, request, folder, force, devices, progress)
            work = json.dumps([comparison.folder, comparison.list_pending_runs()], default=str)
        place, runs = json.loads(world.text_from_main(work))
        everyone: Any = world.size > 1 and dist.new_group(timeout=_PATIENCE, backend="gloo")
        for number, (name, run, sections) in enumerate(runs, 1):
            try:
                Path(place, _TICKETS, str(number)).mkdir()
            except FileExistsError:
                continue
            if world.size > 1 and sections["train"].get("device", "auto") == device:
                sections["train"]["device"] = str(world.device)
            _attempt_run(Path(run), sections, f"Run {number}/{len(runs)} ({name})", progress)
            if comparison:
                comparison.write_summary()
        if everyone:
            dist.barrier(everyone)
        return ComparisonResult(Path(place), comparison.finish() if comparison else {})


def _begin(
    stack: ExitStack,
    request: Request,
    folder: Path | None,
    force: bool,
    devices: int | None,
    progress: Progress,
) -> stored.Comparison:
    """Check every variant and record the request. The folder is held until ``stack`` closes."""
    variants = request.list_variants()
    if folder is None:
        require_writable(files.DEFAULT_PARENT)
    else:
        stack.enter_context(stored.claim_comparison(folder, force=force))
        variants = variants if force else stored.keep_format_1_recipes(folder, variants)
    trials = try_variants(variants, progress)
    if (devices or 1) > 1:
        for trial in trials:
            require_shareable(trial.config)
    if folder is None:
        folder = files.new_folder("compare", trials[0].config["data"]["source"])
        stack.enter_context(stored.claim_comparison(folder, force=False))
    comparison = stored.Comparison(folder, request, trials)
    comparison.begin(force=force)
    shutil.rmtree(folder / _TICKETS, ignore_errors=True)
    (folder / _TICKETS).mkdir()
    stack.callback(shutil.rmtree, folder / _TICKETS, ignore_errors=True)
    command = f"capsule-zoo compare --resume {shlex.quote(str(folder))}"
    stack.enter_context(advise_on_stop(f"The finished runs are kept. Carry on with: {command}"))
    return comparison


def _attempt_run(run: Path, sections: Sections, title: str, progress: Progress) -> None:
    """Train and diagnose one run. If that fails, the cause is left in its folder."""

    def report(stage: str, done: int, total: int | None, note: str = "") -> None:
        progress(f"{title}: {stage}", done, total, note)

    try:
        (run / stored.ERROR).unlink(missing_ok=True)
        metrics, is_begun = files.read_metrics(run), files.has_weights(run)
        if metrics is None:
            run_training(sections, run, is_begun, not is_begun, devices=1, progress=report)
        elif "collapsed" in metrics:
            raise RunError(metrics["collapsed"])
        report("Diagnosing", 0, None)
        device = choose_device(sections["train"].get("device", "auto"))
        write_json(run / stored.DIAGNOSTICS, diagnose_run(run, device))
    except KeyboardInterrupt as stop:
        stop.args = ()  # The run's own advice would resume that run alone.
        raise
    except Exception as error:  # A plugin may raise anything.
        kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
        metrics = files.read_metrics(run) or {}
        stage = "Trained, but not diagnosed. " if metrics else ""
        cause = metrics.get("collapsed") or " ".join(f"{stage}{kind}{error}".split())
        write_text(run / stored.ERROR, f"{cause}\n\n{traceback.format_exc()}")
        notice(f"{title} failed, and the others go on. See {run / stored.ERROR}")
