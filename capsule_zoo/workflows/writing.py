"""Filling a run folder, from its config to its metrics."""

import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, RunError, notice
from capsule_zoo._base.files import name_paths, write_json
from capsule_zoo._base.yamlfiles import write_yaml
from capsule_zoo.models.instances import describe_structure
from capsule_zoo.reports.pages.run import write_run_report
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.saved import save
from capsule_zoo.runs.tasks.interface import Findings, optional_step
from capsule_zoo.training.interrupts import advise_on_stop
from capsule_zoo.training.loop import Outcome, State, Trainer
from capsule_zoo.training.scoring import find_collapse
from capsule_zoo.workflows.plan import Plan, TrainingSet
from capsule_zoo.workflows.resuming import write_checkpoint


@contextmanager
def begin_run(plan: Plan, folder: Path | None, *, force: bool) -> Iterator[Path]:
    """Write the config and the split. Whatever then stops the run, say how to go on."""
    world, config = plan.job.world, plan.config
    with ExitStack() as stack:
        if folder is None and world.is_main:
            folder = files.new_folder(config["model"]["name"], config["data"]["source"])
            stack.enter_context(files.claim_run(folder, force=False))
        folder = Path(world.text_from_main(str(folder)))
        if world.is_main:
            if force:
                files.make_room(folder)
            if not files.is_trained(folder):
                write_yaml(folder / files.CONFIG, config)
            plan.task.write_split(folder)
        advice = f"Carry on with: capsule-zoo train --resume {shlex.quote(str(folder))}"
        if "supplied" in config:
            advice = f"Carry on by calling train again, with resume={str(folder)!r} for out=."
        try:
            with advise_on_stop(advice):
                yield folder
        except InputError as error:
            raise InputError(f"{error} {advice}") from error
        except RunError as error:
            raise RunError(f"{error}{describe_what_is_kept(folder)}") from error


def describe_what_is_kept(folder: Path) -> str:
    """Return the sentences that follow the cause of a failed run."""
    kept = f" Its files are in {folder}."
    if (folder / files.CHECKPOINT).exists():
        kept = f" The last good checkpoint is in {folder}, so start again in another folder."
    if (folder / files.PREVIOUS).exists():
        kept += f" The run that this was to replace is in {folder / files.PREVIOUS}."
    return kept


def fit_and_save(plan: Plan, samples: TrainingSet, state: State | None, folder: Path) -> Outcome:
    """Train from ``state`` with a checkpoint at every epoch, and save the model."""
    job, settings, fingerprint = plan.job, plan.recipe.train, plan.fingerprint
    if job.world.largest(job.world.is_main and files.is_trained(folder)):
        notice(f"{folder} has missing or damaged files, so its model is tested again.")
        return Outcome(files.read_history(folder), "as saved")

    with ExitStack() as stack:
        writer = None
        if settings.tensorboard and job.world.is_main:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(folder / files.TENSORBOARD, filename_suffix=files.EVENTS_SUFFIX)
            stack.enter_context(writer)

        def save_state(state: State) -> None:
            write_checkpoint(plan, folder, fingerprint, state)
            if writer is not None and state.facts["position"] == 0:
                row = dict(state.facts["history"][-1])
                epoch = row.pop("epoch")
                for name, value in row.items():
                    writer.add_scalar(name, value, epoch)

        network, own = job.classifier.network, (plan.optimizer, plan.callbacks)
        before = describe_structure(network)
        trainer = Trainer(network, settings, job.world, job.progress, save_state, *own)
        outcome = trainer.fit(samples.train, samples.validation, state)
    changed = [
        key for key, now in describe_structure(network).items() if before.get(key, now) != now
    ]
    if changed and plan.callbacks:
        notice(
            f"{changed[0]} was changed in training, but is no tensor, so the saved model has its "
            "first value. Keep it in a buffer (register_buffer), and change that in place."
        )
    with optional_step("calibration", {}):
        plan.task.calibrate(job, plan.recipe, samples.train)
    if job.world.is_main:
        files.write_history(folder, outcome.history)
        save(job.classifier, folder / files.MODEL)
    return outcome


def summarise_run(
    plan: Plan, samples: TrainingSet, outcome: Outcome, findings: Findings
) -> dict[str, Any]:
    """Return the content of metrics.json."""
    config, settings = plan.config, plan.recipe.train
    classifier, world = plan.job.classifier, plan.job.world
    metrics = {
        "format_version": config["format_version"],
        "model": config["model"]["name"],
        "data": name_paths(config["data"]["source"]),
        "split": config["data"]["split"],
        "seed": settings.seed,
        **findings.metrics,
        "parameters": sum(parameter.numel() for parameter in classifier.parameters()),
        "backend": samples.backend,
        "device": world.device.type,
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "epochs": len(outcome.history),
        "weights": outcome.weights,
        "train_seconds": round(outcome.history[-1]["seconds"], 2) if outcome.history else 0,
    }
    steps = len(outcome.history) * math.ceil(len(samples.train.order()) / settings.batch_size)
    only_class = find_collapse(classifier.network, samples.train, steps, world.device)
    if only_class is not None:
        metrics["collapsed"] = (
            f"The model has collapsed to one class: it answers {classifier.class_ids[only_class]} "
            "for all of its own training samples. The usual causes are too high a learning rate "
            f"(try --set train.learning_rate={settings.learning_rate / 10:.2g}), too few epochs, "
            "inputs that do not differ, or a faulty plugin (run capsule-zoo check on it)."
        )
    return metrics


def write_reports(
    plan: Plan, outcome: Outcome, findings: Findings, metrics: dict[str, Any], folder: Path
) -> None:
    """Write the pictures, the page, and last the metrics, which mark the run as finished."""
    for name, draw in findings.figures.items():
        with optional_step(name, metrics):
            draw(folder / name)
    with optional_step(files.REPORT, metrics):
        write_run_report(
            folder / files.REPORT,
            metrics=metrics,
            history=outcome.history,
            classifier=plan.job.classifier,
            exhibits=findings.exhibits,
        )
    write_json(folder / files.METRICS, metrics)
    (folder / files.CHECKPOINT).unlink(missing_ok=True)
    if "collapsed" not in metrics:
        files.discard_previous(folder)
