"""``compare``: train variants over several seeds on the same splits, and say which differ."""

import json
import logging
import shlex
import shutil
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from torch import distributed as dist

from capsule_zoo._base.errors import InputError, RunError, logger, notice
from capsule_zoo._base.files import StrPath, require_writable, user_path, write_json, write_text
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.reports.pages.comparison import write_comparison_report
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.tasks.interface import optional_step
from capsule_zoo.training.devices import choose_device
from capsule_zoo.training.interrupts import Interrupted
from capsule_zoo.training.launch import join_processes, require_shareable
from capsule_zoo.workflows.compare import folder as stored
from capsule_zoo.workflows.compare.diagnostics import diagnose_run
from capsule_zoo.workflows.compare.trials import settle
from capsule_zoo.workflows.compare.variants import Request, Variant
from capsule_zoo.workflows.train import run_training

_TICKETS = ".taken"
# A process with no run left waits for the others, however long theirs take.
_PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class ComparisonResult:
    """A comparison's folder, and what its comparison.json holds.

    In a job of several processes only the main one has the summary.
    """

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
        data: A file, a folder or a data set's name.
        vary: Values by option, such as ``{"routing": ["dynamic", "em"], "train.clip": [0, 1]}``.
            None leaves an option unset. The first combination is the reference.
        seeds: How many seeds each variant gets, counted up from ``seed``; 3 by default.
        out: The folder; by default ``runs/compare-<data>-<n>``. Runs that it holds are reused.
        resume: A comparison to carry on with, whose arguments need not be given again.
        force: Replace the runs that ``out`` holds.
        devices: How many processes share out the runs.
        progress: Called as the work advances.
        arguments: Any other argument of ``train``.
    """
    folder = None if (named := resume or out) is None else user_path(named)
    request = Request({}, {})
    if resume is not None and folder is not None:
        if force or (out is not None and user_path(out).resolve() != folder.resolve()):
            raise InputError("--resume carries on in its own folder. Drop --out and --force.")
        request = stored.read_request(folder)
    request = request.updated({"data": data, **arguments}, vary or {}, seeds)
    variants = request.variants()
    numbers = range(variants[0].seed, variants[0].seed + request.seeds)
    job = partial(compare, vary=request.vary, seeds=request.seeds, **request.arguments)
    with (
        join_processes(variants[0].device, devices, job) as world,
        _each_notice_once(),
        ExitStack() as stack,
    ):
        shared = ""
        if world.is_main:
            require_writable(folder or files.DEFAULT_PARENT)
            if folder is not None:
                stack.enter_context(stored.claim_comparison(folder, force=force))
            trials, buffers = settle(variants, progress)
            for trial in trials if (devices or 1) > 1 else ():
                require_shareable(trial.config)
            if folder is None:
                folder = files.new_folder("compare", trials[0].config["data"]["source"])
                stack.enter_context(stored.claim_comparison(folder, force=False))
            settled = {v.folder: asdict(trial) for v, trial in zip(variants, trials, strict=True)}
            stored.begin(folder, request, settled, force=force)
            summarise = partial(stored.write_summary, folder, request, variants, numbers, settled)
            stack.enter_context(_tickets(folder))
            stack.enter_context(_with_advice(folder))
            summarise()
            shared = json.dumps([str(folder), buffers, _pending(folder, variants, numbers)])
        place, buffers, pending = json.loads(world.text_from_main(shared))
        folder = Path(place)
        everyone: Any = (
            dist.new_group(timeout=_PATIENCE, backend="gloo") if world.size > 1 else None
        )
        for ticket, (index, seed) in enumerate(pending):
            if _take(folder, ticket):
                title = f"Run {ticket + 1}/{len(pending)} ({variants[index].name}, seed {seed})"
                variant = variants[index].with_option("data", "buffer", buffers[index])
                if world.size > 1 and variant.device == variants[0].device:
                    variant = variant.with_option("train", "device", str(world.device))
                _attempt(folder, variant.with_option("train", "seed", seed), title, progress)
                if world.is_main:
                    summarise()
        if world.size > 1:
            dist.barrier(everyone)
        if not world.is_main:
            return ComparisonResult(folder, {})
        summary = summarise()
        if not any(run["error"] for row in summary["variants"] for run in row["runs"]):
            stored.discard_replaced(folder)
        with optional_step(files.REPORT, summary):
            write_comparison_report(folder / files.REPORT, summary)
        return ComparisonResult(folder, summary)


def _pending(
    folder: Path, variants: Sequence[Variant], seeds: Sequence[int]
) -> list[tuple[int, int]]:
    """Order the work seed by seed, so that whatever has finished is paired.

    A run that was begun before goes last, in case it is what stopped the comparison.
    """
    runs = {
        (index, seed): folder / stored.run_folder(variant, seed)
        for seed in seeds
        for index, variant in enumerate(variants)
    }
    done = [key for key, run in runs.items() if stored.is_complete(run)]
    if done:
        notice(f"{folder}: {len(done)} of {len(runs)} runs are finished already, and are kept.")
    return sorted((key for key in runs if key not in done), key=lambda key: runs[key].exists())


def _attempt(folder: Path, variant: Variant, title: str, progress: Progress) -> None:
    """Train and diagnose one run. If that fails, the cause is left in its folder."""

    def report(stage: str, done: int, total: int | None, note: str = "") -> None:
        progress(f"{title}: {stage}", done, total, note)

    run = folder / stored.run_folder(variant, variant.seed)
    try:
        (run / stored.ERROR).unlink(missing_ok=True)
        metrics, is_begun = files.read_metrics(run), files.has_weights(run)
        if metrics is None:
            run_training(variant.sections, run, is_begun, not is_begun, devices=1, progress=report)
        elif "collapsed" in metrics:
            raise RunError(metrics["collapsed"])
        report("Diagnosing", 0, None)
        write_json(run / stored.DIAGNOSTICS, diagnose_run(run, choose_device(variant.device)))
    except Exception as error:  # A plugin may raise anything.
        kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
        metrics = files.read_metrics(run) or {}
        stage = "Trained, but not diagnosed. " if metrics else ""
        cause = metrics.get("collapsed") or " ".join(f"{stage}{kind}{error}".split())
        write_text(run / stored.ERROR, f"{cause}\n\n{traceback.format_exc()}")
        notice(f"{title} failed, and the others go on. See {run / stored.ERROR}")


def _take(folder: Path, ticket: int) -> bool:
    """Whether this process is the first to ask for a run. It holds on network file systems too."""
    try:
        (folder / _TICKETS / str(ticket)).mkdir()
    except FileExistsError:
        return False
    return True


@contextmanager
def _tickets(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder / _TICKETS, ignore_errors=True)
    (folder / _TICKETS).mkdir()
    try:
        yield
    finally:
        shutil.rmtree(folder / _TICKETS, ignore_errors=True)


@contextmanager
def _with_advice(folder: Path) -> Iterator[None]:
    advice = (
        "The finished runs are kept. Carry on with: capsule-zoo compare --resume "
        + shlex.quote(str(folder))
    )
    try:
        yield
    except KeyboardInterrupt as stop:
        raise Interrupted(getattr(stop, "exit_code", 130) - 128, f"Interrupted. {advice}") from None
    except RuntimeError as error:
        error.add_note(advice)
        raise


@contextmanager
def _each_notice_once() -> Iterator[None]:
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
