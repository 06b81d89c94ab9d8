"""``viewpoints``: whether capsules recognise new views better than an equally accurate CNN does.

The test of Hinton, Sabour and Frosst (2018), Matrix Capsules with EM Routing. The two models are
matched on familiar views of toys that are held out of the training set, and never on the test set.
"""

import copy
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from capsule_zoo._base.errors import InputError, each_notice_once
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples
from capsule_zoo.models.summary import count_parameters
from capsule_zoo.registry.config import Sections, merge
from capsule_zoo.reports.studies import Row, Study, claim_study, write_study
from capsule_zoo.runs.request import RunRequest, layers_from_arguments
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.training.interrupts import advise_on_stop
from capsule_zoo.training.loop import Trainer
from capsule_zoo.training.scoring import measure_accuracy
from capsule_zoo.training.world import World, choose_device, own_randomness
from capsule_zoo.workflows.compare.code_digest import digest_code
from capsule_zoo.workflows.compare.variants import DEFAULT_SEEDS
from capsule_zoo.workflows.plan import Plan
from capsule_zoo.workflows.studies.protocol import Arguments, match_size, read_protocol
from capsule_zoo.workflows.train import plan_run

_NAME = "viewpoints"
_SPLITS = ("azimuth", "elevation")
_SETS = {"held-out": "Familiar, held out", "familiar": "Familiar, test", "novel": "Novel, test"}
_STOPS = 30


def run_viewpoint_test(
    *,
    out: StrPath,
    seeds: int = DEFAULT_SEEDS,
    force: bool = False,
    device: str = "auto",
    progress: Progress = silent,
    **arguments: Any,
) -> Study:
    """Train the pairs that the folder lacks. ``arguments`` are ``train``'s, for the capsules."""
    folder, protocol = user_path(out), read_protocol(_NAME)
    if seeds < 1:
        raise InputError(f"--seeds must be at least 1, but got {seeds}.")
    cnn, world = protocol.pop("cnn"), World(choose_device(device))
    arguments = protocol | arguments | {"device": device}
    advice = advise_on_stop("The finished pairs are kept. Repeat the command.")
    with claim_study(folder, _NAME) as earlier, each_notice_once(), advice:
        config = _plan(arguments, _SPLITS[0], 0, world).config
        request = {key: config[key] for key in config.keys() - {"command", "versions", "data"}}
        request["train"] = request["train"] | {"device": "auto"}
        request["providers"] = digest_code(config["providers"])
        request = json.loads(json.dumps(request, sort_keys=True))
        pairs = earlier["trials"] if earlier and not force else {}
        if pairs and earlier["request"] != request:
            raise InputError(
                f"{folder}: holds a test with other data, options or code. Choose another --out, "
                "or start afresh with --force."
            )
        for seed, split in itertools.product(range(seeds), _SPLITS):
            if (name := f"{split}, seed {seed}") not in pairs:
                capsules = _plan(arguments, split, seed, world)
                control = _plan_control(cnn, arguments, capsules, split)
                pairs[name] = _compare_pair({"Capsules": capsules, "CNN": control}, name, progress)
                write_study(folder, _NAME, _gather_table(request, pairs, seeds))
        return write_study(folder, _NAME, _gather_table(request, pairs, seeds))


def choose_stops(curves: Sequence[Sequence[float]]) -> list[int]:
    """Return where each curve first comes nearest to the best accuracy that all of them reach."""
    shared = min(max(curve) for curve in curves)
    gaps = [[abs(accuracy - shared) for accuracy in curve] for curve in curves]
    return [own.index(min(own)) for own in gaps]


def _plan(arguments: Arguments, split: str, seed: int, world: World) -> Plan:
    views: Sections = {"dataset": {"novel": split, "hold_out": True}, "train": {"seed": seed}}
    try:
        request = RunRequest.from_sections(merge(*layers_from_arguments(arguments), views))
    except InputError as error:
        if "novel" not in str(error) and "dataset.*" not in str(error):
            raise
        raise InputError(
            f"--data {arguments['data']}: has no viewpoints. Name a data set with the options "
            f"novel and hold_out, such as {read_protocol(_NAME)['data']}."
        ) from error
    with own_randomness(world.device):
        return plan_run(open_task(request.source, world), request, world)


def _plan_control(cnn: Arguments, arguments: Arguments, capsules: Plan, split: str) -> Plan:
    """The CNN has the capsules' size, images, augmentation, batches and epochs."""
    network, settings = capsules.job.classifier.network, capsules.recipe.train
    sized = match_size(cnn, count_parameters(network), network.input_shape, network.num_classes)
    shared = {key: arguments[key] for key in ("data", "data_dir", "device") if key in arguments}
    budget = {"epochs": settings.epochs, "batch_size": settings.batch_size}
    options = {key: capsules.config[key] for key in ("dataset", "augment")}
    own = sized | shared | budget | {"options": options}
    return _plan(own, split, settings.seed, capsules.job.world)


def _compare_pair(plans: Mapping[str, Plan], title: str, progress: Progress) -> dict[str, Any]:
    trained = [_train(plan, f"{title}: {name}", progress) for name, plan in plans.items()]
    stops = choose_stops([[stop.accuracy for stop in own] for own in trained])
    results = {}
    for (name, plan), own, index in zip(plans.items(), trained, stops, strict=True):
        network = plan.job.classifier.network
        network.load_state_dict(own[index].weights)
        results[name] = {
            "errors": {key: 1 - _measure_on(plan, key) for key in _SETS},
            "parameters": count_parameters(network),
            "stopped_at_step": own[index].step,
            "held_out_accuracy_by_step": {stop.step: stop.accuracy for stop in own},
        }
    return results


class _Stop(NamedTuple):
    step: int
    accuracy: float
    weights: dict[str, Tensor]


def _train(plan: Plan, title: str, progress: Progress) -> list[_Stop]:
    """Return the places at which the training could have stopped, closer together at its start."""
    network, world = plan.job.classifier.network, plan.job.world
    stops: list[_Stop] = []

    def note_stop(stage: str, done: int, total: int | None, note: str = "") -> None:
        progress(title, done, total, note)
        if total and done / total >= ((len(stops) + 1) / _STOPS) ** 2:
            weights = copy.deepcopy(network.state_dict())
            stops.append(_Stop(done, _measure_on(plan, "held-out"), weights))
            network.train()

    with own_randomness(world.device):
        Trainer(network, plan.recipe.train, world, note_stop).fit(plan.cut_training_set().train)
    return stops


def _measure_on(plan: Plan, name: str) -> float:
    assert isinstance(plan.task, ImageTask)
    world = plan.job.world
    samples = ImageSamples(plan.task.test_sets[name], ImageAugmentSettings(), world.device)
    return measure_accuracy(plan.job.classifier.network, samples, world)


def _gather_table(request: dict[str, Any], pairs: dict[str, Any], seeds: int) -> Study:
    rows = []
    for split in _SPLITS:
        found = [pairs[name] for s in range(seeds) if (name := f"{split}, seed {s}") in pairs]
        errors: dict[str, dict[str, list[float]]] = {}
        for model in found[0] if found else ():
            own = [pair[model]["errors"] for pair in found]
            errors[model] = {title: [each[key] for each in own] for key, title in _SETS.items()}
            size = {"Parameters": f"{found[0][model]['parameters']:,}"}
            rows.append(Row([split.capitalize(), model], errors[model], size))
        if found:
            first, second = errors.values()
            gaps = {t: [a - b for a, b in zip(first[t], second[t], strict=True)] for t in first}
            rows.append(Row([split.capitalize(), "Difference"], gaps, {}))
    note = (
        f"Error % on {request['dataset']['name']}, of {request['model']['name']} and a CNN of its "
        "size, stopped at equal error on familiar views of held-out toys."
    )
    return Study(request, ["New", "Model"], rows, note, pairs)
