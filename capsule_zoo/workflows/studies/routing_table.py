"""``routing-table``: every routing at two depths beside a CNN of equal size, on several tasks.

Each cell is a comparison of its own, in ``<task>/<row>-<depth>``. So it resumes as one does, and
the table is whatever the folder holds.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError, choices, each_notice_once
from capsule_zoo._base.files import StrPath, atomic_path, user_path
from capsule_zoo._base.memory import measure_sample_bytes
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.evaluation.scoreboard import Values
from capsule_zoo.images import ImageData
from capsule_zoo.reports.studies import Row, Study, claim_study, write_study
from capsule_zoo.runs.saved import load
from capsule_zoo.sources.opening import DataSettings, Source
from capsule_zoo.training.interrupts import advise_on_stop
from capsule_zoo.training.launch import join_processes
from capsule_zoo.workflows.compare.comparison import compare
from capsule_zoo.workflows.compare.folder import SUMMARY
from capsule_zoo.workflows.compare.variants import DEFAULT_SEEDS
from capsule_zoo.workflows.studies.protocol import count_weights, match_size, read_protocol

_NAME, _IMAGES, _CNN = "table", "images.npz", "CNN"


def make_routing_table(
    *,
    out: StrPath,
    routings: Sequence[str] = (),
    tasks: Sequence[str] = (),
    seeds: int | None = None,
    steps: int | None = None,
    data_dir: StrPath | None = None,
    force: bool = False,
    device: str = "auto",
    devices: int | None = None,
    progress: Progress = silent,
) -> Study | None:
    """Train the runs that the folder lacks, and write its table. Only the main process gets it."""
    folder, protocol = user_path(out), read_protocol("table")
    for task in set(tasks) - set(protocol["tasks"]):
        raise InputError(f"--task {task}: no such task. {choices(task, protocol['tasks'])}")
    for flag, count in (("--seeds", seeds), ("--steps", steps)):
        if count is not None and count < 1:
            raise InputError(f"{flag} must be at least 1, but got {count}.")
    rows = [_CNN, *dict.fromkeys(map(_spell_routing, routings or registry.entries("routing")))]
    job = partial(
        make_routing_table, out=folder, routings=routings, tasks=tasks, force=force, device=device
    )
    with join_processes(device, devices, job) as world, each_notice_once(), ExitStack() as stack:
        request: dict[str, Any] = {}
        if world.is_main:
            earlier = stack.enter_context(claim_study(folder, _NAME))
            request = _settle_request(folder, earlier, protocol, seeds, steps)
            write_study(folder, _NAME, _gather_table(folder, protocol, request))
            for task in tasks or protocol["tasks"]:
                _store_images(folder / task / _IMAGES, protocol, task, request["steps"], data_dir)
        request = json.loads(world.text_from_main(json.dumps(request)))
        stack.enter_context(advise_on_stop("The finished runs are kept. Repeat the command."))
        cells = [
            (task, row, depth)
            for task in tasks or protocol["tasks"]
            for depth in protocol["depths"]
            for row in rows
        ]
        own = cells[world.rank :: world.size]
        for done, (task, row, depth) in enumerate(own):
            progress("Training the table", done, len(own), f"{task}: {row}, depth {depth}")
            compare(
                **_describe_runs(folder / task / _IMAGES, protocol, row, depth, request["steps"]),
                out=folder / task / f"{row.replace(':', '+')}-{depth}",
                seeds=request["seeds"],
                force=force and (row != _CNN or not routings),
                device=str(world.device),
                devices=1,
            )
        world.largest(0)
        if not world.is_main:
            return None
        return write_study(folder, _NAME, _gather_table(folder, protocol, request))


def _spell_routing(name: str) -> str:
    """Return the name under which ``list`` shows it."""
    entry = registry.find("routing", name)
    return next(key for key, other in registry.entries("routing").items() if other == entry)


def _settle_request(
    folder: Path, earlier: Any, protocol: Mapping[str, Any], seeds: int | None, steps: int | None
) -> dict[str, int]:
    """What is not given stays as the folder has it. All rows must have the same budget."""
    before = earlier["request"] if earlier else {"seeds": DEFAULT_SEEDS, "steps": protocol["steps"]}
    if steps not in (None, before["steps"]) and any(folder.glob(f"*/{_IMAGES}")):
        raise InputError(
            f"{folder}: its rows take {before['steps']} steps, and all must take as many. Leave "
            "out --steps, or choose another --out."
        )
    return {"seeds": seeds or before["seeds"], "steps": steps or before["steps"]}


def _store_images(
    path: Path, protocol: Mapping[str, Any], name: str, steps: int, data_dir: StrPath | None
) -> None:
    """Draw a task's images once for all its runs: as many as make whole epochs of the budget."""
    if path.exists():
        return
    task, batch = protocol["tasks"][name], protocol["training"]["batch_size"]
    settings = DataSettings(source=task["data"], directory=str(data_dir) if data_dir else None)
    data = Source.resolve(settings, {"name": task["data"], **task.get("dataset", {})}).open()
    assert isinstance(data, ImageData)
    epochs = math.ceil(steps / (min(len(data.train), protocol["most_images"]) // batch))
    order = np.random.default_rng(0).permutation(len(data.train))
    train, test = data.train.subset(order[: steps // epochs * batch]), data.tests[task["test"]]
    with atomic_path(path) as temporary:
        np.savez(
            temporary,
            x_train=train.images,
            y_train=train.labels,
            x_test=test.images,
            y_test=test.labels,
        )


def _describe_runs(
    images: Path, protocol: Mapping[str, Any], row: str, depth: str, steps: int
) -> dict[str, Any]:
    """Return the arguments of ``compare`` for one cell."""
    with np.load(images) as arrays:
        shape, labels = arrays["x_test"].shape[1:], arrays["y_train"]
    capsules = protocol["capsules"]
    capsules = capsules | {"model": capsules["model"] | {"layers": protocol["depths"][depth]}}
    epochs = steps * protocol["training"]["batch_size"] // len(labels)
    shared = {"data": images, "epochs": epochs, **protocol["training"]}
    if row == _CNN:
        classes = len(np.unique(labels))
        size = count_weights(capsules, shape, classes)
        return shared | match_size(protocol["cnn"], size, shape, classes, depth=int(depth))
    return shared | capsules | {"vary": {"routing": [row]}}


def _gather_table(folder: Path, protocol: Mapping[str, Any], request: dict[str, int]) -> Study:
    scores: dict[tuple[str, str], dict[str, Values]] = defaultdict(dict)
    costs = {}
    tasks = {k: task for k, task in protocol["tasks"].items() if any(folder.glob(f"{k}/*/"))}
    for number, (name, task) in enumerate(tasks.items()):
        for path in folder.glob(f"{name}/*/{SUMMARY}"):
            (variant,) = json.loads(path.read_text("utf-8"))["variants"]
            labels = variant["options"].get("routing", _CNN), path.parent.name.rpartition("-")[2]
            accuracy = variant["figures"].get("overall_accuracy")
            scores[labels][task["title"]] = accuracy["values"] if accuracy else [None]
            if accuracy and number == 0:
                costs[labels] = _measure_costs(path.parent, variant, request["steps"])
    first = next((task["title"] for task in tasks.values()), "")
    note = (
        f"Accuracy % after {request['steps']} steps of {protocol['training']['batch_size']} "
        f"images. Size, speed and memory are on {first}; memory is what training keeps of each "
        "image for the backward pass."
    )
    order = sorted(scores, key=lambda key: (int(key[1]), key[0] != _CNN, key[0]))
    rows = [Row(list(key), scores[key], costs.get(key, {})) for key in order]
    return Study(request, ["Routing", "Depth"], rows, note)


def _measure_costs(comparison: Path, variant: Mapping[str, Any], steps: int) -> dict[str, str]:
    accuracies = variant["figures"]["overall_accuracy"]["values"]
    run = next(run for run, a in zip(variant["runs"], accuracies, strict=True) if a is not None)
    network = load(comparison / run["folder"]).network.train()
    inputs, labels = torch.zeros(32, *network.input_shape), torch.zeros(32, dtype=torch.long)
    return {
        "Parameters": f"{variant['parameters']:,}",
        "ms per step": f"{1000 * variant['figures']['train_seconds']['mean'] / steps:.1f}",
        "kB per image": f"{math.ceil(measure_sample_bytes(network, inputs, labels) / 1000):,}",
    }
