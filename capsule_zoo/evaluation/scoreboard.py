"""A run's network beside its baselines: what each is called, and whether one does better."""

from collections.abc import Mapping
from typing import Any

FIGURES = {"overall_accuracy": "OA %", "average_accuracy": "AA %", "kappa": "Kappa x100"}
BASELINE_TITLES = {
    "position_only": "Position only",
    "svm": "Per-pixel SVM",
    "smoothed_svm": "Smoothed SVM",
    "lda": "Per-pixel LDA",
    "random_forest": "Random forest",
}
# A lead in overall accuracy below this is not worth a sentence.
_LEAST_LEAD = 0.005


def list_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return every score of a tested run by its title: the model's first, then the baselines'."""
    scores = {metrics["model"]: metrics["test"]}
    for key, score in _find_further_scores(metrics).items():
        scores["With the refiner" if key == "refined" else f"Test set “{key}”"] = score
    for key, score in metrics.get("baselines", {}).items():
        title = BASELINE_TITLES.get(key, key)
        scores[f"{title}, on a sample" if score.get("subsampled") else title] = score
    return scores


def list_figures(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers that runs are compared by, the other scores as overall accuracies."""
    others = _find_further_scores(metrics) | metrics.get("baselines", {})
    figures = {key: metrics["test"][key] for key in FIGURES}
    figures |= {key: score["overall_accuracy"] for key, score in others.items()}
    return figures | {"train_seconds": metrics.get("train_seconds")}


def describe_better_baseline(model: str, figures: Mapping[str, Any]) -> str:
    """Say which baseline that reads the spectra beats the model; nothing if none does."""
    rivals = [key for key in BASELINE_TITLES if key in figures and key != "position_only"]
    best = max(rivals, key=figures.__getitem__, default=None)
    if best is None or figures[best] < figures["overall_accuracy"] + _LEAST_LEAD:
        return ""
    return (
        f"A simpler model does better here: {BASELINE_TITLES[best]} scores {figures[best]:.1%}, "
        f"against {figures['overall_accuracy']:.1%} for {model}."
    )


def _find_further_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's scores besides ``test``: with a refiner, and on further test sets."""
    others = {k: v for k, v in metrics.items() if k != "test" and isinstance(v, Mapping)}
    return {key: score for key, score in others.items() if "overall_accuracy" in score}
