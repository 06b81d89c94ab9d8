"""``sample --uncertain``: points for the user to label, for the next training."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import StrPath, claim_outputs, list_paths, user_path
from capsule_zoo._base.progress import Progress
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import LABELS
from capsule_zoo.runs.mapping import as_trained, network_tiles, require_gauge
from capsule_zoo.runs.saved import load, model_file
from capsule_zoo.runs.tasks.reopened_scene import ReopenedScene
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.finding import find_siblings, open_labels
from capsule_zoo.scenes.labels.points import list_point_outputs, write_points
from capsule_zoo.scenes.trust.proposals import choose_points, gather_candidates
from capsule_zoo.training.world import World, choose_device
from capsule_zoo.workflows.class_maps import is_map


def propose_points(
    run: StrPath,
    count: int,
    out: Path,
    within: StrPath | None,
    seed: int,
    force: bool,
    progress: Progress,
    *,
    allow_unfamiliar: bool = False,
    device: str = "auto",
    backend: str = "auto",
    **flags: Any,
) -> dict[str, Any]:
    """Write ``count`` unlabelled pixels that are uncertain, unlike each other and spread out."""
    if count < 1:
        raise InputError(f"--uncertain {count}: give 1 or more.")
    classifier = None if is_map(run) else load(run, device=device, backend=backend)
    if not isinstance(classifier, SceneClassifier):
        raise InputError(f"{run}: --uncertain needs a run that was trained on a scene. Pass one.")
    require_gauge(classifier, "--uncertain")
    with claim_outputs(list_point_outputs(out), force=force):
        task = ReopenedScene.reopen(classifier, flags)
        is_own = task.was_learned_by(classifier)
        if is_own:
            allowed = task.restore_split(run, classifier).labels <= 0
        else:
            allowed = np.ones(task.data.shape[:2], bool)
            with suppress(InputError), without_notices():  # Another scene need have no labels.
                allowed = ReopenedScene.reopen(classifier, flags, with_labels=True).labels <= 0
        if within is not None:
            allowed &= open_labels(user_path(within)).read(task.data, ReadOptions()).ids > 0
        scene = as_trained(classifier, task.data, familiar_only=not allow_unfamiliar)
        job = Job(classifier, World(choose_device(device)), progress)
        tiles = network_tiles(job, scene, allowed, gauged=True)
        candidates = gather_candidates(tiles, allowed, count, seed)
        if candidates is None:
            where = "" if within is None else f" within {within}"
            raise InputError(f"{scene.source}: every pixel with data{where} has a label already.")
        chosen = choose_points(candidates, count, float(classifier.gauge.limit))
        if len(chosen.places) < count:
            notice(f"Only {len(chosen.places):,} pixels are left to label.")
        facts = {"confidence": chosen.confidence, "novelty": chosen.novelty}
        rounded = {title: values.astype(float).round(3) for title, values in facts.items()}
        write_points(out, task.data, chosen.places, "uncertain", rounded)
    return {
        "out": str(out),
        "design": "uncertain",
        "points": len(chosen.places),
        "confidence": float(chosen.confidence.mean()),
        "unknown": int((chosen.novelty > 1).sum()),
        "labels": _list_first_labels(run, classifier) if is_own else [],
    }


def _list_first_labels(run: StrPath, classifier: SceneClassifier) -> list[str]:
    """Return the files that hold the labels of a run on one scene."""
    data = classifier.config["data"]
    if classifier.origin.scenes:
        return []
    if data.get("labels"):
        return list_paths(data["labels"])
    cube = user_path(data["source"])
    if cube.is_file() and not data["split"].lower().startswith("mask:"):
        return [str([*find_siblings(cube), cube][0])]
    return [str(model_file(run).with_name(LABELS))]
