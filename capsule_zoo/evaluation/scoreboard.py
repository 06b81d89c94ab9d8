"""A run's network beside its baselines: what each is called, and whether one does better."""

from collections.abc import Mapping
from typing import Any

from capsule_zoo.evaluation.metrics import Score

BASELINE_TITLES = {
    "position_only": "Position only",
    "svm": "Per-pixel SVM",
    "smoothed_svm": "Smoothed SVM",
    "lda": "Per-pixel LDA",
    "smoothed_lda": "Smoothed LDA",
    "random_forest": "Random forest",
    "smoothed_random_forest": "Smoothed random forest",
}
# A lead in overall accuracy below this is not worth a sentence.
_LEAST_LEAD = 0.005


def name_baseline(key: str) -> str:
    """Return the title of an entry of the metrics' ``baselines``."""
    return BASELINE_TITLES.get(key, key)


def find_further_scores(metrics: Mapping[str, Any]) -> dict[str, Score]:
    """Return the model's scores besides ``test``: with a refiner, and on further test sets."""
    return {
        key: value
        for key, value in metrics.items()
        if key != "test" and isinstance(value, Mapping) and "overall_accuracy" in value
    }


def list_scores(metrics: Mapping[str, Any]) -> dict[str, Score]:
    """Return every score of a tested run by its title: the model's first, then the baselines'."""
    scores = {metrics["model"]: metrics["test"]}
    for key, score in find_further_scores(metrics).items():
        scores["With the refiner" if key == "refined" else f"Test set “{key}”"] = score
    for key, score in metrics.get("baselines", {}).items():
        scores[name_baseline(key) + (", on a sample" if score.get("subsampled") else "")] = score
    return scores


def describe_better_baseline(name: str, accuracy: float, baselines: Mapping[str, float]) -> str:
    """Say which baseline that reads the spectra beats the model ``name``; nothing if none does."""
    rivals = {key: value for key, value in baselines.items() if key != "position_only"}
    best = max(rivals, key=rivals.__getitem__, default=None)
    if best is None or rivals[best] < accuracy + _LEAST_LEAD:
        return ""
    return (
        f"A simpler model does better here: {name_baseline(best)} scores {rivals[best]:.1%}, "
        f"and {name} {accuracy:.1%}."
    )


def compare_with_baselines(metrics: Mapping[str, Any]) -> str:
    """Return ``describe_better_baseline`` for a tested run."""
    baselines = {key: s["overall_accuracy"] for key, s in metrics.get("baselines", {}).items()}
    accuracy = metrics["test"]["overall_accuracy"]
    return describe_better_baseline(metrics["model"], accuracy, baselines)
