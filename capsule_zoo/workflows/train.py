"""``train``: plan a run, train it, test it and write its folder."""

import os
import shlex
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsule_zoo._base.errors import InputError, RunError, notice
from capsule_zoo._base.files import StrPath, require_writable, user_path, write_json
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo._base.yamlfiles import read_mapping, write_yaml
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.registry.config import (
    COMPONENT_SECTIONS,
    Sections,
    config_document,
    merge,
    read_config,
)
from capsule_zoo.reports.pages.run import write_run_report
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.checkpoint import Checkpoint, log_epoch, require_tensorboard
from capsule_zoo.runs.flags import command_words, layers_from_arguments, list_data_files
from capsule_zoo.runs.saved import Classifier, load, save
from capsule_zoo.runs.tensorfiles import read_tensors
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.collapse import find_collapse
from capsule_zoo.training.interrupts import Interrupted
from capsule_zoo.training.launch import is_main_process, joined, require_shareable
from capsule_zoo.training.loop import State, Trainer
from capsule_zoo.training.seeding import own_randomness
from capsule_zoo.training.world import World
from capsule_zoo.workflows.plan import (
    Plan,
    plan_run,
    plan_with_stored_labels,
    rehearse,
    require_same_run,
)
from capsule_zoo.workflows.tasks.interface import optional_step


@dataclass(frozen=True)
class RunResult:
    """A finished run: its folder, and what its metrics.json holds.

    In a job of several processes only the main one has the metrics.
    """

    folder: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class _Facts:
    """What metrics.json and the report say of the training itself."""

    history: list[dict[str, float]]
    weights: str
    seconds: float
    backend: str


def train(
    data: StrPath | None = None,
    *,
    model: Spec | StrPath | None = None,
    frontend: Spec | None = None,
    routing: Spec | None = None,
    squash: Spec | None = None,
    decoder: Spec | None = None,
    loss: Spec | None = None,
    refiner: Spec | None = None,
    options: Mapping[str, Any] | None = None,
    config: StrPath | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    force: bool = False,
    devices: int | None = None,
    progress: Progress = silent,
    **flags: Any,
) -> RunResult:
    """Train, test and write a run folder, as ``capsule-zoo train`` does.

    Args:
        data: A file, a folder or a data set's name.
        model: Like the other components: a name, a mapping with ``name`` and options, or a class.
            A model may also be a YAML file.
        options: What ``--set`` gives, such as ``{"routing.iterations": 5}``.
        config: A config file, which all other arguments override.
        out: The run folder; by default ``runs/<model>-<data>-<n>``.
        resume: An unfinished run to carry on with.
        force: Replace the run that ``out`` holds.
        devices: How many processes to train with. Under ``torchrun``, 1 works alone.
        progress: Called as the work advances.
        flags: The command's other options under their own names, such as ``labels``, ``split``,
            ``data_dir``, ``seed``, ``epochs``, ``batch_size``, ``device`` and ``backend``.
    """
    parts = {"frontend": frontend, "routing": routing, "squash": squash, "decoder": decoder}
    rest = {"model": model, "loss": loss, "refiner": refiner, "options": options, "config": config}
    layers = layers_from_arguments({"data": data, **parts, **rest, **flags})
    if resume is not None:
        if force or (out is not None and Path(out).resolve() != Path(resume).resolve()):
            raise InputError("--resume carries on in the run's own folder. Drop --out and --force.")
        if not (user_path(resume) / files.CONFIG).is_file():
            raise InputError(f"{resume}: holds no run to resume. Start one with --out {resume}.")
        _mend_config(user_path(resume))
        layers.insert(0, read_config(resume))
    folder = resume if resume is not None else out
    # A run's own config may be replaced along with that run, but a copy of one is the user's.
    is_copy = config is not None and out is not None and not files.has_weights(user_path(out))
    return run_training(
        merge(*layers, same_data=resume is not None),
        folder,
        resume is not None,
        force,
        devices,
        progress,
        inputs=[config, Path(config, files.CONFIG)] if config and is_copy else [],
    )


def run_training(
    sections: Sections,
    out: StrPath | None,
    resume: bool,
    force: bool,
    devices: int | None = None,
    progress: Progress = silent,
    inputs: Sequence[StrPath] = (),
) -> RunResult:
    """Carry out the run that ``sections`` describe. Every process of a job calls this."""
    folder = None if out is None else user_path(out)
    if resume and folder is not None and (metrics := _read_intact_run(folder)):
        return _finished(folder, sections, metrics)
    if (devices or 1) > 1:
        named = [kind for kind in COMPONENT_SECTIONS if "name" in sections.get(kind, {})]
        chosen = {kind: resolve(kind, sections[kind]) for kind in named}
        require_shareable(config_document(sections, chosen, {}))
    job = {"call": "train", "sections": sections, "out": out, "resume": resume, "force": force}
    device = str(sections.get("train", {}).get("device", "auto"))
    with ExitStack() as stack:
        if folder is None:
            require_writable(files.DEFAULT_PARENT)
        elif devices == 1 or is_main_process():
            read = [] if resume else [*inputs, *list_data_files(sections.get("data", {}))]
            stack.enter_context(files.claim_run(folder, force=force or resume, inputs=read))
        world = stack.enter_context(joined(device, devices, job))
        stack.enter_context(own_randomness(world.device))
        progress("Preparing", 0, None)
        saved = read_mapping(folder / files.CONFIG) if resume and folder else {}
        if (
            folder
            and saved.get("format_version") == 1
            and zipfile.is_zipfile(folder / files.LABELS)
        ):
            plan = plan_with_stored_labels(sections, folder / files.LABELS, world)
        else:
            plan = plan_run(sections, world)
        config = plan.classifier.config
        config["command"] = shlex.join(["capsule-zoo", "train", *command_words(sections)])
        if resume and folder is not None:
            require_same_run(saved, config, folder / files.CONFIG)
            config["command"] = saved.get("command", config["command"])
            if (folder / files.MODEL).exists() and not (folder / files.CHECKPOINT).exists():
                return _conclude(folder, _test_again(plan, folder, world, progress))
        return _carry_out(plan, folder, world, progress, resume=resume, force=force)


def _mend_config(folder: Path) -> None:
    """A config that was cut short may still parse, and would then describe another run."""
    path = folder / files.CONFIG
    if b"\nversions:" in path.read_bytes():
        return
    if not (folder / files.MODEL).exists():
        raise InputError(
            f"{path}: is not a run's whole config. Copy it again, or start a run with --out."
        )
    with files.claim_run(folder, force=True):
        write_yaml(path, read_tensors(folder / files.MODEL)[1]["config"])
    notice(f"{path} was damaged, and has been restored from the model.")


def _read_intact_run(folder: Path) -> dict[str, Any] | None:
    """Return a finished run's metrics, unless a file that can be rebuilt is damaged."""
    archives = [folder / name for name in (files.SPLIT, files.LABELS)]
    if any(path.exists() and not zipfile.is_zipfile(path) for path in archives):
        return None
    return files.read_metrics(folder)


def _finished(folder: Path, sections: Sections, metrics: dict[str, Any]) -> RunResult:
    """Return a finished run as it is, unless what was asked for is another run."""
    trained_on = read_tensors(folder / files.MODEL)[1].get("trained_on")
    if sections != merge(read_config(folder)):
        world = World(torch.device("cpu"))
        on_cpu = merge(sections, {"train": {"device": "cpu", "backend": "auto"}})
        with own_randomness(world.device):
            asked = plan_run(on_cpu, world).classifier
        require_same_run(read_mapping(folder / files.CONFIG), asked.config, folder / files.CONFIG)
        if not is_same_data(trained_on, str(asked.trained_on)):
            raise InputError(f"{folder}: was trained on other data. Start a new run with --out.")
    notice(f"{folder} is finished already, so nothing was trained.")
    return _conclude(folder, metrics)


def _test_again(plan: Plan, folder: Path, world: World, progress: Progress) -> dict[str, Any]:
    """Rebuild what a trained run has lost, from its model and its data."""
    asked, trained = plan.classifier, load(folder, backend=plan.settings.backend).to(world.device)
    if not is_same_data(trained.trained_on, str(asked.trained_on)) or not _split_alike(
        trained, asked
    ):
        raise InputError(
            f"{folder}: has damaged files, which only its original data, labels and split can "
            "rebuild. Point --data and --labels at them."
        )
    notice(f"{folder} has missing or damaged files, so its model is tested again.")
    samples, _ = plan.task.samples(trained, world)
    backend = rehearse(trained.network, samples, plan.settings, world)
    if world.is_main:
        plan.task.write_split(folder)
    history = files.read_history(folder)
    facts = _Facts(history, "as saved", history[-1].get("seconds", 0) if history else 0, backend)
    return _finish(Plan(plan.task, trained), samples, facts, folder, world, progress)


def _split_alike(first: Classifier, second: Classifier) -> bool:
    same_pixels = np.array_equal(
        np.asarray(first.training_pixels), np.asarray(second.training_pixels)
    )
    return same_pixels and first.held_out == second.held_out


def _carry_out(
    plan: Plan, folder: Path | None, world: World, progress: Progress, *, resume: bool, force: bool
) -> RunResult:
    classifier, settings, config = plan.classifier, plan.settings, plan.classifier.config
    checkpoint = Checkpoint(classifier, plan.task.fingerprint, world)
    state = checkpoint.restore(folder) if resume and folder is not None else None
    samples, validation = plan.task.samples(classifier, world)
    if settings.patience and validation is None:
        raise InputError("train.patience needs a validation set. Add --validation 10%.")
    backend = rehearse(classifier.network, samples, settings, world)
    writer_class = require_tensorboard() if settings.tensorboard else None
    is_new = folder is None
    if is_new and world.is_main:
        folder = files.new_folder(config["model"]["name"], config["data"]["source"])
    home = Path(world.text_from_main(str(folder)))
    with ExitStack() as stack:
        writer = None
        if world.is_main:
            if is_new:
                stack.enter_context(files.claim_run(home, force=False))
            if force:
                files.make_room(home)
            write_yaml(home / files.CONFIG, config)
            plan.task.write_split(home)
            if writer_class is not None:
                logs = str(home / files.TENSORBOARD)
                writer = writer_class(logs, filename_suffix=files.EVENTS_SUFFIX)
                stack.enter_context(writer)
        stack.enter_context(_with_advice(home))

        def keep(state: State) -> None:
            checkpoint.save(home, state)
            if writer is not None:
                log_epoch(writer, state)

        trainer = Trainer(
            classifier.network,
            samples,
            settings,
            world,
            validation=validation,
            save=keep,
            progress=progress,
        )
        if state is not None:
            trainer.restore(state)
        trainer.run()
        if world.is_main:
            files.write_history(home, trainer.history)
            save(classifier, home / files.MODEL)
        facts = _Facts(trainer.history, trainer.kept, trainer.seconds, backend)
        metrics = _finish(plan, samples, facts, home, world, progress)
    return _conclude(home, metrics)


def _finish(
    plan: Plan, samples: Samples, facts: _Facts, folder: Path, world: World, progress: Progress
) -> dict[str, Any]:
    classifier, config = plan.classifier, plan.classifier.config
    findings = plan.task.test(classifier, folder, world, progress)
    if not world.is_main:
        return {}
    metrics = {
        "format_version": config["format_version"],
        "model": config["model"]["name"],
        "data": config["data"]["source"],
        "split": config["data"]["split"],
        "seed": plan.settings.seed,
        **findings.metrics,
        "parameters": sum(parameter.numel() for parameter in classifier.parameters()),
        "backend": facts.backend,
        "device": world.device.type,
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "epochs": len(facts.history),
        "weights": facts.weights,
        "train_seconds": round(facts.seconds, 2),
    }
    steps = len(facts.history) * -(-len(samples.order()) // plan.settings.batch_size)
    if (only := find_collapse(classifier.network, samples, steps, world.device)) is not None:
        metrics["collapsed"] = (
            f"The model has collapsed to one class: it answers {classifier.class_ids[only]} for "
            "all of its own training samples. The usual causes are too high a learning rate (try "
            f"--set train.learning_rate={plan.settings.learning_rate / 10:.2g}), too few epochs, "
            "inputs that do not differ, or a faulty plugin (run capsule-zoo check on it)."
        )
    with optional_step(files.REPORT, metrics):
        write_run_report(
            folder / files.REPORT,
            metrics=metrics,
            history=facts.history,
            classifier=classifier,
            exhibits=findings.exhibits,
        )
    write_json(folder / files.METRICS, metrics)
    (folder / files.CHECKPOINT).unlink(missing_ok=True)
    if "collapsed" not in metrics:
        files.discard_previous(folder)
    return metrics


def _conclude(folder: Path, metrics: dict[str, Any]) -> RunResult:
    if "collapsed" in metrics:
        raise RunError(f"{metrics['collapsed']} Its files are in {folder}.{_previous_note(folder)}")
    return RunResult(folder, metrics)


def _previous_note(folder: Path) -> str:
    previous = folder / files.PREVIOUS
    return f" The run that this was to replace is in {previous}." if previous.exists() else ""


@contextmanager
def _with_advice(folder: Path) -> Iterator[None]:
    """Whatever stops a run that has begun, say what was kept and how to go on."""
    advice = f"Carry on with: capsule-zoo train --resume {shlex.quote(os.fspath(folder))}"
    try:
        yield
    except KeyboardInterrupt as stop:
        number = stop.exit_code - 128 if isinstance(stop, Interrupted) else 2
        raise Interrupted(number, f"{str(stop) or 'Interrupted.'} {advice}") from None
    except InputError as error:
        raise InputError(f"{error} {advice}") from error
    except RunError as error:
        kept = ""
        if (folder / files.CHECKPOINT).exists():
            kept = f" The last good checkpoint is in {folder}, so start again in another folder."
        raise RunError(f"{error}{kept}{_previous_note(folder)}") from error
    except RuntimeError as error:
        error.add_note(advice)
        raise
