"""A run's report.html."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.files import StrPath
from capsule_zoo._base.yamlfiles import format_yaml
from capsule_zoo.evaluation.scoreboard import describe_better_baseline, list_figures, list_scores
from capsule_zoo.maps.colours import ORANGE
from capsule_zoo.reports.pages.image_figures import lay_out_images
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.reports.pages.reliability_figure import lay_out_reliability
from capsule_zoo.reports.pages.rendering import Line, inline_picture, line_chart, write_page
from capsule_zoo.reports.pages.scene_figures import lay_out_scene
from capsule_zoo.runs.classifier import Classifier, ImageClassifier, SceneClassifier

_LARGEST_TABLE = 30
_CONFUSIONS = 5
_FULL_SHADE = np.array([40, 110, 190])
# Each kind of data has a template, which extends the run's, and a function that fills it.
_LAYOUTS: dict[type, tuple[str, Callable[..., dict[str, Any]]]] = {
    SceneClassifier: ("scene_run", lay_out_scene),
    ImageClassifier: ("image_run", lay_out_images),
}


def write_run_report(
    path: StrPath,
    *,
    metrics: Mapping[str, Any],
    history: Sequence[Mapping[str, float]],
    classifier: Classifier,
    exhibits: Mapping[str, Any],
) -> None:
    """Write one page from metrics.json's content, the epochs, and the ``exhibits`` of a test."""
    template, lay_out = _LAYOUTS[type(classifier)]
    test, config = metrics["test"], hide_folders(classifier.config)
    named = {key: metrics[key] for key in ("split", "failed") if key in metrics}
    metrics = {**metrics, **hide_folders(named)}
    distances = metrics.get("leakage", {}).get("accuracy_by_distance")
    write_page(
        path,
        template,
        title=f"{metrics['model']} on {Path(metrics['data']).name or metrics['data']}",
        metrics=metrics,
        test=test,
        scores=test and list_scores(metrics),
        better_baseline=test and describe_better_baseline(metrics["model"], list_figures(metrics)),
        by_distance=distances and _chart_distances(distances),
        confusion=test and _shade_confusion(test),
        reliability=lay_out_reliability(classifier, metrics),
        curves=history and _chart_history(history),
        command=config["command"],
        config=format_yaml(config),
        exhibits=exhibits and lay_out(classifier, **exhibits),
    )


def _chart_distances(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    places = range(len(rows))
    network = Line("network", places, [100 * row["network"] for row in rows])
    position = Line("position only", places, [100 * row["position_only"] for row in rows], ORANGE)
    return line_chart([network, position], [str(row["to"]) for row in rows])


def _chart_history(history: Sequence[Mapping[str, float]]) -> dict[str, dict[str, Any]]:
    columns = {key: np.array([row.get(key) for row in history]) for key in history[0]}
    epochs = columns["epoch"]
    accuracies = [Line("training batches", epochs, 100 * columns["train_accuracy"])]
    if "validation_accuracy" in columns:
        accuracies.append(Line("validation", epochs, 100 * columns["validation_accuracy"], ORANGE))
    loss = Line("training batches", epochs, columns["loss"])
    return {"Loss": line_chart([loss]), "Accuracy %": line_chart(accuracies)}


def _shade_confusion(test: Mapping[str, Any]) -> dict[str, Any]:
    """Shade each row by its shares: as a table, or as a picture when there are many classes."""
    counts = np.array(test["confusion"])
    # The root keeps a mistake of a few percent visible.
    shades = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(min=1))
    mistakes = counts - np.diag(counts.diagonal())
    commonest = np.argsort(-mistakes, axis=None, kind="stable")[:_CONFUSIONS].tolist()
    is_large = len(counts) > _LARGEST_TABLE
    return {
        "shades": shades.round(2),
        "picture": is_large and inline_picture(255 + shades[..., None] * (_FULL_SHADE - 255)),
        "commonest": [divmod(cell, len(counts)) for cell in commonest if mistakes.flat[cell]],
    }
