"""Testing on several scenes in turn, and adding up what they show."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy import ndimage

from capsule_zoo.evaluation.baselines import Baselines, nearest_labels
from capsule_zoo.evaluation.metrics import Score, add_scores, score
from capsule_zoo.evaluation.reliability import add_reliabilities
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import MAP
from capsule_zoo.runs.tasks.interface import Findings, optional_step
from capsule_zoo.runs.tasks.scenes import SceneTask

# The side of the square that all the scenes' small maps fill between them.
_OVERVIEW_PIXELS = 1400


def score_scenes(
    job: Job[SceneClassifier], tasks: Iterable[tuple[str, SceneTask]], count: int, is_own: bool
) -> Findings:
    """Score about ``count`` named scenes. ``is_own`` says that they bear the run's own split."""
    rows, maps, exhibits, most = list[dict[str, Any]](), {}, dict[str, Any](), -1
    scores: dict[str, list[Score]] = {"test": [], "refined": []}
    left_out, training, metrics = Counter[str](), Counter[int](), dict[str, Any]()
    reliabilities = defaultdict[str, list[Any]](list)
    audit = _Audit(job.classifier) if is_own else None
    for name, task in tasks:
        found = replace(task, is_audited=False).score(job)
        if not job.world.is_main:
            continue
        test, predicted = found.metrics["test"], found.exhibits["predicted"]
        samples = found.metrics["samples"]
        accuracy = test and test["overall_accuracy"]
        rows.append({"name": name, "samples": samples, "overall_accuracy": accuracy})
        for key, parts in scores.items():
            parts += filter(None, [found.metrics.get(key)])
        for key, part in found.metrics.get("reliability", {}).items():
            reliabilities[key].append(part)
        left_out.update(found.left_out)
        training.update(task.labels[task.split.train].tolist())
        step = math.ceil(max(predicted.shape) * math.sqrt(max(count, 4)) / _OVERVIEW_PIXELS)
        maps[name] = predicted[::step, ::step].copy()
        if samples["test"] > most:
            most, exhibits, shown = samples["test"], found.exhibits, name
        if audit and "failed" not in metrics:
            with optional_step("audit", metrics):
                audit.add(replace(task, split=found.exhibits["split"]))
    if not job.world.is_main:
        return Findings()
    sizes = {side: sum(row["samples"][side] for row in rows) for side in rows[0]["samples"]}
    metrics |= {"samples": sizes, "test": None, "scenes": rows}
    metrics |= {key: add_scores(parts) for key, parts in scores.items() if parts}
    if reliabilities:
        metrics["reliability"] = {key: add_reliabilities(v) for key, v in reliabilities.items()}
    if audit and metrics["test"] and "failed" not in metrics:
        job.progress("Auditing the split", 0, None)
        with optional_step("audit", metrics):
            metrics |= audit.conclude(rows)

    def draw_maps(path: Path) -> None:
        from capsule_zoo.maps.figure import save_overview

        classifier = job.classifier
        title = f"{classifier.config['model']['name']} on {len(maps)} scenes"
        save_overview(path, maps, classifier.class_names, title=title, colours=classifier.colours)

    exhibits["overview"] = {"shown": shown, "maps": maps, "training": training}
    return Findings(metrics, exhibits, {MAP: draw_maps}, dict(left_out))


class _Audit:
    """The baselines and the nearness to training pixels, gathered scene by scene."""

    def __init__(self, classifier: SceneClassifier) -> None:
        self.classifier, origin = classifier, classifier.origin
        self.tested, self.window = sum(s["test"] for s in origin.scenes), classifier.input_shape[1]
        seed = classifier.config["train"]["seed"]
        self.baselines = Baselines(len(origin.training_pixels), self.tested, seed)
        self.by_position, self.inside, self.overlapping = list[Score](), 0, 0

    def add(self, task: SceneTask) -> None:
        labels, known, test = task.labels, task.split.train | task.split.validation, task.split.test
        self.baselines.add(task.data, labels, known, test)
        if known.any() and test.any():
            copied = nearest_labels(labels, known, test)
            self.by_position.append(score(labels[test], copied, task.data.class_names))
            distance = ndimage.distance_transform_cdt(~known, "chessboard")[test]
            self.inside += int((distance <= self.window // 2).sum())
            self.overlapping += int((distance < self.window).sum())

    def conclude(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        # Pixels that an earlier run learned from have left the test side.
        self.tested = self.baselines.tested = sum(row["samples"]["test"] for row in rows)
        baselines = self.baselines.score(self.classifier.class_names)
        tested = [row for row in rows if row["samples"]["test"]]
        if len(self.by_position) == len(tested):
            baselines = {"position_only": add_scores(self.by_position), **baselines}
        is_inductive = self.classifier.config["preprocess"]["inductive"]
        leakage = {
            "window": self.window,
            "test_pixels_near_training": self.inside / self.tested,
            "test_patches_overlapping_training": self.overlapping / self.tested,
            "preprocessing_saw_unlabelled_pixels": not is_inductive and bool(self.by_position),
            "verdict": self._judge(tested),
        }
        return {"baselines": baselines, "leakage": leakage}

    def _judge(self, tested: list[dict[str, Any]]) -> str:
        if self.by_position:
            return (
                f"The test pixels come from scenes that were trained on, and "
                f"{self.inside / self.tested:.0%} of them lie inside a training patch of their own "
                "scene. So this does not measure mapping a new scene; for that, try --split "
                "scenes:70%."
            )
        verdict = "No test scene took any part in training, so this estimates"
        if len(tested) == 1:
            return f"{verdict} a new scene like {tested[0]['name']}. One scene shows no spread."
        accuracies = [row["overall_accuracy"] for row in tested]
        spread = f"{min(accuracies):.1%} to {max(accuracies):.1%}"
        return f"{verdict} new scenes like these {len(tested)}, which score from {spread}."
