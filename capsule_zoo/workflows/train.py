"""``train``: from data to a run folder."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from capsule_zoo._base.errors import InputError, RunError, notice
from capsule_zoo._base.files import StrPath, require_writable, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.models.instances import put_in_place
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.registry.config import COMPONENT_SECTIONS, Sections, config_document, merge
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.classifier import Classifier, Job, attach_classifier
from capsule_zoo.runs.inheriting import copy_weights, inherit_origins, list_classes
from capsule_zoo.runs.request import RunRequest, layers_from_arguments, list_data_files
from capsule_zoo.runs.supplied import NOTHING, Supplied
from capsule_zoo.runs.tasks import find_task_class, open_task
from capsule_zoo.runs.tasks.interface import AnyTask
from capsule_zoo.sources.memory import IN_MEMORY, is_in_memory, open_in_memory
from capsule_zoo.training.launch import is_main_process, join_processes, require_shareable
from capsule_zoo.training.loop import Callback
from capsule_zoo.training.step import OwnOptimizer, make_optimizer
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
    classifier = task.build_classifier(preprocessor, blueprint, config)
    _take_weights(classifier, request)
    world.copy_from_main(classifier.to(world.device))
    refiner = request.refiner.build() if request.refiner else None
    own, job = request.supplied, Job(classifier, world, progress, refiner)
    optimizer = None if own.optimizer is None else make_optimizer(classifier.network, own.optimizer)
    return Plan(task, recipe, job, optimizer, own.callbacks)


def _take_weights(classifier: Classifier, request: RunRequest) -> None:
    """Put the user's module, or an earlier run's weights, in the place of the fresh ones."""
    start, module, init = request.start, request.supplied.model, request.train.init
    if start is not None:
        if start.origin.trained_on and not len(start.origin.signatures):
            try:
                start.origin = find_task_class(start).sign_origin(init or "", start)
            except InputError as error:
                raise InputError(
                    "This older run needs its own data and its whole folder, to keep its training "
                    f"samples out of the test. Put {start.config['data']['source']} back, and "
                    "pass the run's folder to --init."
                ) from error
        inherit_origins(start, classifier)
    if module is not None:
        classifier.network = put_in_place(module, classifier.network)
    elif start is not None:
        same_classes = list_classes(start) == list_classes(classifier)
        copy_weights(start.network, classifier.network, same_classes=same_classes)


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
    with writing.begin_run(plan, out, force=force) as folder, ExitStack() as stack:
        if request.supplied.model is not None:
            stack.callback(attach_classifier, request.supplied.model, plan.job.classifier)
        outcome = writing.fit_and_save(plan, samples, state, folder)
        findings = plan.task.score(plan.job)
        if not world.is_main:
            return RunResult(folder, {})
        metrics = writing.summarise_run(plan, samples, outcome, findings)
        writing.write_reports(plan, outcome, findings, metrics, folder)
    return _conclude(folder, metrics)


def train(
    data: Any = None,
    *,
    test: Any = None,
    model: Spec | StrPath | nn.Module | None = None,
    frontend: Spec | None = None,
    routing: Spec | None = None,
    squash: Spec | None = None,
    decoder: Spec | None = None,
    loss: Spec | None = None,
    refiner: Spec | None = None,
    optimizer: OwnOptimizer | None = None,
    callbacks: Sequence[Callback] = (),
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
        data: A file, a folder, a pattern or a data set's name; or a list of scenes. From memory,
            a pair of images and labels, or of a cube and its label map; a ``Dataset`` of torch's.
        test: A pair or a ``Dataset`` to test on, beside images from memory.
        model: Like the other components: a name, a mapping with ``name`` and options, or a class.
            A model may also be a YAML file, or a module, which is trained in place.
        optimizer: In place of AdamW: an optimiser of that module's parameters, or a function from
            parameters to one. It keeps its own rates, unless ``schedule`` is given.
        callbacks: Called after each epoch with its row of the history, to which they may add, and
            the network. One that raises ``StopIteration`` ends the training.
        options: What ``--set`` gives, such as ``{"routing.iterations": 5}``.
        config: A config file, which all other arguments override.
        out: The run folder; by default ``runs/<model>-<data>-<n>``.
        resume: An unfinished run to carry on with.
        force: Replace the run that ``out`` holds.
        devices: How many processes to train with. Under ``torchrun``, 1 works alone.
        progress: Called as the work advances.
        flags: The command's other options under their own names, such as ``labels``, ``split``,
            ``data_dir``, ``seed``, ``init``, ``epochs``, ``batch_size`` and ``device``.
    """
    if is_in_memory(flags.get("labels")):
        data = (data, flags.pop("labels"))
    if test is not None and not is_in_memory(data):
        raise InputError("test= goes with data from Python. For files, use evaluate afterwards.")
    if not isinstance(flags.get("validation"), str | float | int | None):
        raise InputError('validation= is a share of the training data, such as "10%", not data.')
    module = model.network if isinstance(model, Classifier) else model
    supplied = Supplied(
        open_in_memory(data, test) if is_in_memory(data) else None,
        module if isinstance(module, nn.Module) else None,
        optimizer,
        callbacks,
    )
    data = data if supplied.data is None else IN_MEMORY
    model = model if supplied.model is None else None
    parts = {"frontend": frontend, "routing": routing, "squash": squash, "decoder": decoder}
    rest = {"model": model, "loss": loss, "refiner": refiner, "options": options, "config": config}
    layers = layers_from_arguments({"data": data, **parts, **rest, **flags})
    supplied.refuse_idle_options(merge(*layers))
    if supplied.describe() and (devices or 1) > 1:
        raise InputError("Objects from Python exist in this process alone. Leave out devices.")
    name = None if resume is None else resuming.require_same_objects(user_path(resume), supplied)
    layers.insert(0, supplied.list_defaults(name))
    if resume is None:
        # A run's own config may be replaced along with that run, but a copy of one is the user's.
        is_copy = out is not None and not files.has_weights(user_path(out))
        inputs = [config, Path(config, files.CONFIG)] if config and is_copy else []
        return run_training(merge(*layers), out, False, force, devices, progress, inputs, supplied)
    folder = user_path(resume)
    if force or (out is not None and user_path(out).resolve() != folder.resolve()):
        raise InputError("--resume carries on in the run's own folder. Drop --out and --force.")
    saved = resuming.read_run_config(folder)
    sections, metrics = merge(saved, *layers, same_data=True), resuming.read_intact_metrics(folder)
    if metrics is None:
        return run_training(sections, folder, True, False, devices, progress, (), supplied)
    if sections != merge(saved):  # It must not be passed off as another run.
        anywhere = merge(sections, {"train": {"backend": "auto"}})
        request = RunRequest.from_sections(anywhere, supplied)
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
    supplied: Supplied = NOTHING,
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
            if init := sections.get("train", {}).get("init"):
                read += [init, Path(init, files.MODEL)]
            stack.enter_context(files.claim_run(folder, force=force or resume, inputs=read))
        device = str(sections.get("train", {}).get("device", "auto"))
        share = partial(run_training, sections, out, resume, force)
        world = stack.enter_context(join_processes(device, devices, share))
        stack.enter_context(own_randomness(world.device))
        progress("Preparing", 0, None)
        if resume and folder:
            sections = resuming.keep_stored_labels(sections, folder, world)
        request = RunRequest.from_sections(sections, supplied)
        return _carry_out(request, folder, resume, force, world, progress)


def _conclude(folder: Path, metrics: dict[str, Any]) -> RunResult:
    if "collapsed" in metrics:
        raise RunError(metrics["collapsed"] + writing.describe_what_is_kept(folder))
    return RunResult(folder, metrics)
