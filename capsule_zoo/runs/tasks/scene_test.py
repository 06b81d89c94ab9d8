"""Testing a model on one scene after another, and adding up what they show."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo.evaluation.audit import Auditor
from capsule_zoo.evaluation.baselines import Baselines
from capsule_zoo.evaluation.metrics import add_scores, score
from capsule_zoo.evaluation.reliability import add_reliabilities
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import MAP
from capsule_zoo.runs.mapping import SceneMap, as_trained, map_scene
from capsule_zoo.runs.reopening import find_inherited_pixels
from capsule_zoo.runs.tasks.interface import Findings, optional_step, tell_of_inherited
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.scenes.splits.spatial import near
from capsule_zoo.scenes.splits.split import SPATIAL

# The side of the square that several scenes' small maps fill between them.
_OVERVIEW_PIXELS = 1400
# This was said when the scene was first opened.
_BANDS_MATCHED = "so they are (matched by wavelength|estimated)"


def score_scenes(
    job: Job[SceneClassifier], sheets: Sequence[Sheet], split_name: str, *, maps_all: bool = False
) -> Findings:
    """Score the sheets' test sides. Without ``maps_all``, no more is classified than that takes."""
    classifier, labelled = job.classifier, [sheet for sheet in sheets if sheet.class_ids]
    auditor = _begin_audit(classifier, labelled)
    results, maps, left_out = {}, {}, {"trained_on": 0, "no_data": 0}
    metrics: dict[str, Any] = {}
    shown, exhibits = "", dict[str, Any]()
    for sheet in labelled:
        scene, split = _open_as_predicted(job, sheet), sheet.split
        mapped = map_scene(job, scene, None if maps_all else split.test)
        if not job.world.is_main:
            continue
        scorable = split.test & (mapped.ids > 0)
        split = replace(split, test=scorable & ~_find_inherited(job, scene, split))
        left_out["trained_on"] += int(scorable.sum() - split.test.sum())
        left_out["no_data"] += sheet.count("test") - int(scorable.sum())
        results[sheet.name] = _score_map(mapped, scene, split)
        step = math.ceil(max(scene.shape[:2]) * max(len(labelled), 4) ** 0.5 / _OVERVIEW_PIXELS)
        maps[sheet.name] = mapped.ids[::step, ::step].copy()
        if not exhibits or split.test.sum() > exhibits["split"].test.sum():
            shown, exhibits = sheet.name, {"scene": scene, "split": split, "mapped": mapped}
        if auditor and "failed" not in metrics:
            job.progress("Auditing the split", 0, None)
            with optional_step("audit", metrics):
                auditor.add(scene, split, mapped.ids)
    if not job.world.is_main:
        return Findings()
    tell_of_inherited(left_out["trained_on"])
    metrics |= _add_results(list(results.values()))
    if auditor and metrics["test"] and "failed" not in metrics:
        with optional_step("audit", metrics):
            inductive = classifier.config["preprocess"]["inductive"]
            metrics |= auditor.conclude(exhibits["scene"].class_names, inductive, split_name)
    if len(sheets) > 1:
        metrics["scenes"] = [_describe_scene(name, result) for name, result in results.items()]
        training = sum((Counter(sheet.counts["train"]) for sheet in sheets), Counter[int]())
        exhibits["overview"] = {"shown": shown, "maps": maps, "training": training}
    return Findings(metrics, exhibits, {MAP: partial(_draw_map, classifier, exhibits)}, left_out)


def _begin_audit(classifier: SceneClassifier, sheets: Sequence[Sheet]) -> Auditor | None:
    """Baselines are fair only where they can learn from every pixel that the network did."""
    known = sum(sheet.count("train", "validation") for sheet in sheets)
    tested = sum(sheet.count("test") for sheet in sheets)
    if not tested or known != len(classifier.origin.training_pixels):
        return None
    baselines = Baselines(known, tested, classifier.config["train"]["seed"])
    return Auditor(classifier.input_shape[1], baselines)


def _open_as_predicted(job: Job[SceneClassifier], sheet: Sheet) -> Scene:
    """Treat the scene as ``predict`` would, so that its accuracy is that map's."""
    scene, is_new = sheet.open(), not sheet.count("train")
    with without_notices(_BANDS_MATCHED):
        try:
            familiar_only = is_new and not job.allow_unfamiliar
            return as_trained(job.classifier, scene, familiar_only=familiar_only)
        except InputError as error:
            matched = as_trained(job.classifier, scene)
            notice(f"This scene is tested, though predict will refuse it. {error}")
            return matched


def _find_inherited(job: Job[SceneClassifier], scene: Scene, split: Split) -> NDArray[np.bool_]:
    """Return the pixels that earlier runs learned; in a spatial split, all in their reach."""
    classifier = job.classifier
    earlier = [] if job.assume_unseen else classifier.earlier
    found = find_inherited_pixels(scene, np.asarray(scene.labels) > 0, earlier) & ~split.known
    name = str(classifier.config.get("data", {}).get("split")).lower()
    is_spatial = name.startswith(SPATIAL) and split.train.any()
    return near(found, classifier.input_shape[1] // 2) if earlier and is_spatial else found


def _score_map(mapped: SceneMap, scene: Scene, split: Split) -> dict[str, Any]:
    truth = np.asarray(scene.labels)[split.test]
    result: dict[str, Any] = {"samples": {side: int(m.sum()) for side, m in vars(split).items()}}
    for name, ids in (("test", mapped.ids), ("refined", mapped.refined)):
        if len(truth) and ids is not None:
            result[name] = score(truth, ids[split.test], scene.class_names)
    if len(truth):
        result["reliability"] = mapped.measure_reliability(split.test, truth)
    return result


def _add_results(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    sizes = {side: sum(result["samples"][side] for result in results) for side in SIDES}
    total: dict[str, Any] = {"samples": sizes, "test": None}
    if tested := [result for result in results if "test" in result]:
        for name in (name for name in ("test", "refined") if name in tested[0]):
            total[name] = add_scores([result[name] for result in tested])
        parts = [result["reliability"] for result in tested]
        total["reliability"] = {k: add_reliabilities([p[k] for p in parts]) for k in parts[0]}
    return total


def _describe_scene(name: str, result: Mapping[str, Any]) -> dict[str, Any]:
    accuracy = result["test"]["overall_accuracy"] if "test" in result else None
    return {"name": name, "samples": result["samples"], "overall_accuracy": accuracy}


def _draw_map(classifier: SceneClassifier, exhibits: Mapping[str, Any], path: Path) -> None:
    from capsule_zoo.maps.figure import save_map_figure, save_overview

    model = classifier.config["model"]["name"]
    names, colours = classifier.class_names, classifier.colours
    if "overview" in exhibits:
        maps = exhibits["overview"]["maps"]
        save_overview(path, maps, names, title=f"{model} on {len(maps)} scenes", colours=colours)
    else:
        title = f"{model} on {Path(exhibits['scene'].source).name}"
        save_map_figure(path, exhibits["mapped"].ids, names, title=title, colours=colours)
