"""A run's report.html."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.files import StrPath
from capsule_zoo._base.yamlfiles import format_yaml
from capsule_zoo.evaluation.scoreboard import BASELINE_TITLES
from capsule_zoo.reports.pages import trust
from capsule_zoo.reports.pages.charts import BLUE, ORANGE, Line, line_chart
from capsule_zoo.reports.pages.image_exhibits import image_exhibits
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.reports.pages.rendering import inline_picture, write_page
from capsule_zoo.reports.pages.scene_exhibits import scene_exhibits
from capsule_zoo.runs.classifier import Classifier

_LARGEST_TABLE = 30
_CONFUSIONS = 5
_FULL_SHADE = np.array([40, 110, 190])

History = Sequence[Mapping[str, float]]


def write_run_report(
    path: StrPath,
    *,
    metrics: Mapping[str, Any],
    history: History,
    classifier: Classifier,
    exhibits: Mapping[str, Any],
) -> None:
    """Write one page from metrics.json's content, the epochs, and the ``exhibits`` of a test."""
    test, config = metrics["test"], hide_folders(classifier.config)
    named = {key: metrics[key] for key in ("split", "failed") if key in metrics}
    metrics = {**metrics, **hide_folders(named)}
    write_page(
        path,
        "run",
        title=f"{metrics['model']} on {Path(metrics['data']).name or metrics['data']}",
        metrics=metrics,
        test=test,
        verdict=trust.verdict(metrics),
        cautions=trust.cautions(metrics),
        others=_other_scores(metrics),
        by_distance=_by_distance(metrics["leakage"]) if "leakage" in metrics else None,
        scene=scene_exhibits(**exhibits) if "scene" in exhibits else None,
        galleries=image_exhibits(classifier, **exhibits) if "images" in exhibits else [],
        confusion=_confusion(test) if test else None,
        curves=_curves(history) if history else [],
        command=config["command"],
        config=format_yaml(config),
    )


def _other_scores(metrics: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Name the refined map's scores, those on further test sets, and the baselines'."""
    own = [
        ("With the refiner" if key == "refined" else f"Test set “{key}”", value)
        for key, value in metrics.items()
        if key != "test" and isinstance(value, Mapping) and "overall_accuracy" in value
    ]
    return own + [(BASELINE_TITLES.get(k, k), v) for k, v in metrics.get("baselines", {}).items()]


def _by_distance(leakage: Mapping[str, Any]) -> dict[str, Any]:
    rows = leakage["accuracy_by_distance"]
    lines = [
        Line(name, colour, np.arange(len(rows)), [100 * row[key] for row in rows])
        for key, name, colour in (
            ("network", "network", BLUE),
            ("position_only", "position only", ORANGE),
        )
    ]
    return line_chart(
        "Accuracy % by distance",
        "pixels to the nearest training pixel, up to",
        lines,
        x_names=[str(row["to"]) for row in rows],
    )


def _confusion(test: Mapping[str, Any]) -> dict[str, Any]:
    """Shade each row by its shares: as a table, or as a picture when there are many classes."""
    counts, classes = np.array(test["confusion"]), test["per_class"]
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    # The root keeps a mistake of a few percent visible.
    shades = np.sqrt(shares)
    mistakes = counts - np.diag(counts.diagonal())
    commonest = np.argsort(-mistakes, axis=None, kind="stable")[:_CONFUSIONS]
    is_large = len(counts) > _LARGEST_TABLE
    return {
        "shades": shades.round(2),
        "picture": is_large and inline_picture(255 + shades[..., None] * (_FULL_SHADE - 255)),
        "commonest": [
            (classes[true], classes[taken], int(counts[true, taken]), float(shares[true, taken]))
            for true, taken in zip(*np.unravel_index(commonest, counts.shape), strict=True)
            if mistakes[true, taken]
        ],
    }


def _curves(history: History) -> list[dict[str, Any]]:
    epochs = [row["epoch"] for row in history]
    accuracies = [
        Line(name, colour, epochs, [100 * row[key] for row in history])
        for key, name, colour in (
            ("train_accuracy", "training batches", BLUE),
            ("validation_accuracy", "validation", ORANGE),
        )
        if key in history[0]
    ]
    loss = Line("training batches", BLUE, epochs, [row["loss"] for row in history])
    return [line_chart("Loss", "epoch", [loss]), line_chart("Accuracy %", "epoch", accuracies)]
