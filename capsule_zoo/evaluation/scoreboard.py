"""Which does better: a run's network or its baselines, and one variant or another over seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from scipy import special

from capsule_zoo.evaluation.audit import TELLING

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
CONFIDENCE = 0.95

Values = Sequence[float | None]
"""A figure for each seed; None where that run has not finished."""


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


def spread(values: Values) -> dict[str, Any]:
    """Return the mean and the sample standard deviation of the values that there are."""
    present = [value for value in values if value is not None]
    deviation = statistics.stdev(present) if len(present) > 1 else None
    return {"mean": statistics.fmean(present), "sd": deviation, "values": list(values)}


def paired_difference(values: Values, reference: Values) -> dict[str, Any] | None:
    """Return the mean difference over the seeds that both have, with Student's t interval."""
    pairs = zip(values, reference, strict=True)
    differences = [a - b for a, b in pairs if a is not None and b is not None]
    if not (count := len(differences)):
        return None
    mean, low, high = statistics.fmean(differences), None, None
    if count > 1:
        quantile = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2))
        reach = quantile * statistics.stdev(differences) / math.sqrt(count)
        low, high = mean - reach, mean + reach
    return {"mean": mean, "low": low, "high": high, "pairs": count}


def judge_variants(variants: Sequence[Mapping[str, Any]], *, same_splits: bool) -> str:
    """Say which variants are shown to differ from the first, and what limits that."""
    names: dict[str, list[str]] = defaultdict(list)
    for variant in variants[1:]:
        names[_judge_difference(variant["difference"], variants[0]["name"])].append(variant["name"])
    sentences = [f"{judgement}: {'; '.join(found)}." for judgement, found in names.items()]
    if not same_splits:
        sentences.append("The variants differ in data or split, so only the seeds are shared.")
    means = {v["name"]: {key: f["mean"] for key, f in v["figures"].items()} for v in variants}
    best = max(means, key=lambda name: means[name].get("overall_accuracy", -1))
    model = f"the best variant, {best}" if len(variants) > 1 else "the network"
    sentences.append(describe_better_baseline(model, means[best]))
    position = max(figures.get("position_only", 0) for figures in means.values())
    if position > TELLING:
        sentences.append(
            f"Copying the nearest training label scores {position:.1%} without any spectrum, "
            "which leaves little to tell models apart by; try fewer labels or --split blocks:50%."
        )
    return " ".join(filter(None, sentences))


def _judge_difference(difference: Mapping[str, Any] | None, first: str) -> str:
    if difference is None or difference["low"] is None:
        return f"Too few finished seeds to compare with {first}, which takes two"
    if difference["low"] <= 0 <= difference["high"]:
        return f"Not shown to differ from {first}, as the interval includes zero"
    outcome = "Better" if difference["low"] > 0 else "Worse"
    return f"{outcome} than {first} at {CONFIDENCE:.0%} confidence"


def _find_further_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's scores besides ``test``: with a refiner, and on further test sets."""
    others = {k: v for k, v in metrics.items() if k != "test" and isinstance(v, Mapping)}
    return {key: score for key, score in others.items() if "overall_accuracy" in score}
