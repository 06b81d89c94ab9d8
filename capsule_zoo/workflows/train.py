"""``train``: from data to a run folder."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, RunError, notice
from capsule_zoo._base.files import StrPath, StrPaths, require_writable, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.registry.config import COMPONENT_SECTIONS, Sections, config_document, merge
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.request import RunRequest, layers_from_arguments, list_data_files
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.runs.tasks.interface import AnyTask
from capsule_zoo.training.launch import is_main_process, join_processes, require_shareable
from capsule_zoo.training.world import World, own_randomness, reseed
from capsule_zoo.workflows import resuming, writing
from capsule_zoo.workflows.plan import Plan, describe_run


@dataclass(frozen=True)
class RunResult:
    """A finished run: its folder, and (in the main process) what its metrics.json holds."""

    folder: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)


def plan_run(task: AnyTask, request: RunRequest, world: World, progress: Progress = silent) -> Plan:
    """Split, choose the recipe, fit the features and build. ``compare`` and estimators do too."""
    blueprint = request.choose_model(task.kind, world.device)
    task = task.divide(request, blueprint)
    recipe = task.choose_recipe(request, blueprint)
    blueprint = task.adapt_model(request, blueprint, recipe)
    preprocessor = task.fit_features(recipe)
    reseed(world.device, recipe.train.seed, "weights")
    config = describe_run(request, task, blueprint, recipe)
    classifier = task.build_classifier(preprocessor, blueprint, config).to(world.device)
    world.copy_from_main(classifier)
    refiner = request.refiner.build() if request.refiner else None
    return Plan(task, recipe, Job(classifier, world, progress, refiner))


def _carry_out(
    request: RunRequest,
    out: Path | None,
    resume: bool,
    force: bool,
    world: World,
    progress: Progress,
) -> RunResult:
    """Open, plan, fit, save, score and report. Bad input is refused before anything is written."""
    task = open_task(request.source, world)
    plan = plan_run(task, request, world, progress)
    state = resuming.restore_run(plan, out) if resume and out else None
    samples = plan.cut_training_set()
    with writing.begin_run(plan, out, force=force) as folder:
        outcome = writing.fit_and_save(plan, samples, state, folder)
        findings = plan.task.score(plan.job)
        if not world.is_main:
            return RunResult(folder, {})
        metrics = writing.summarise_run(plan, samples, outcome, findings)
        writing.write_reports(plan, outcome, findings, metrics, folder)
    return _conclude(folder, metrics)


def train(
    data: StrPaths | None = None,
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
        data: A file, a folder, a pattern or a data set's name; or a list of scenes.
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
    if resume is None:
        # A run's own config may be replaced along with that run, but a copy of one is the user's.
        is_copy = out is not None and not files.has_weights(user_path(out))
        inputs = [config, Path(config, files.CONFIG)] if config and is_copy else []
        return run_training(merge(*layers), out, False, force, devices, progress, inputs)
    folder = user_path(resume)
    if force or (out is not None and user_path(out).resolve() != folder.resolve()):
        raise InputError("--resume carries on in the run's own folder. Drop --out and --force.")
    saved = resuming.read_run_config(folder)
    sections, metrics = merge(saved, *layers, same_data=True), resuming.read_intact_metrics(folder)
    if metrics is None:
        return run_training(sections, folder, True, False, devices, progress)
    if sections != merge(saved):  # It must not be passed off as another run.
        request = RunRequest.from_sections(merge(sections, {"train": {"backend": "auto"}}))
        world = World(torch.device("cpu"))
        with own_randomness(world.device):
            plan = plan_run(open_task(request.source, world), request, world)
        resuming.restore_run(plan, folder)
    notice(f"{folder} is finished already, so nothing was trained.")
    return _conclude(folder, metrics)


def run_training(
    sections: Sections,
    out: StrPath | None,
    resume: bool,
    force: bool,
    devices: int | None = None,
    progress: Progress = silent,
    inputs: Sequence[StrPath] = (),
) -> RunResult:
    """Claim the folder, join the processes and carry out the run. Every process calls this."""
    folder = None if out is None else user_path(out)
    if (devices or 1) > 1:
        named = [kind for kind in COMPONENT_SECTIONS if "name" in sections.get(kind, {})]
        chosen = {kind: resolve(kind, sections[kind]) for kind in named}
        require_shareable(config_document(sections, chosen, {}))
    with ExitStack() as stack:
        if folder is None:
            require_writable(files.DEFAULT_PARENT)
        elif devices == 1 or is_main_process():
            read = [] if resume else [*inputs, *list_data_files(sections.get("data", {}))]
            stack.enter_context(files.claim_run(folder, force=force or resume, inputs=read))
        device = str(sections.get("train", {}).get("device", "auto"))
        share = partial(run_training, sections, out, resume, force)
        world = stack.enter_context(join_processes(device, devices, share))
        stack.enter_context(own_randomness(world.device))
        progress("Preparing", 0, None)
        if resume and folder:
            sections = resuming.keep_stored_labels(sections, folder, world)
        request = RunRequest.from_sections(sections)
        return _carry_out(request, folder, resume, force, world, progress)


def _conclude(folder: Path, metrics: dict[str, Any]) -> RunResult:
    if "collapsed" in metrics:
        raise RunError(metrics["collapsed"] + writing.describe_what_is_kept(folder))
    return RunResult(folder, metrics)
