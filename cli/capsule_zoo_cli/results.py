"""A run's figures as tables."""

from collections.abc import Mapping
from typing import Any

from capsule_zoo_cli.console import print_table, say


def percent(fraction: float | None) -> str:
    """Return a fraction as a percentage, or a dash where it is undefined."""
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Print accuracy by class, then overall beside the baselines, then what that means."""
    from capsule_zoo.evaluation.scoreboard import BASELINE_TITLES

    test = metrics["test"]
    if test is None:
        say("Every label was used for training, so no accuracy is reported.")
        return
    print_table(
        ("Id", "Class", "Tested", "Accuracy %"),
        (
            (row["id"], row["name"] or "", f"{row['samples']:,}", percent(row["accuracy"]))
            for row in test["per_class"]
        ),
        text_columns=2,
    )
    say()
    lines = {metrics["model"]: test}
    for key, value in metrics.items():
        if key != "test" and isinstance(value, Mapping) and "overall_accuracy" in value:
            lines[f"  {key}"] = value
    lines |= {BASELINE_TITLES.get(k, k): v for k, v in metrics.get("baselines", {}).items() if v}
    figures = ("overall_accuracy", "average_accuracy", "kappa")
    print_table(
        (f"On {test['samples']:,} test samples", "OA %", "AA %", "Kappa x100"),
        ((name, *(percent(line[key]) for key in figures)) for name, line in lines.items()),
    )
    if verdict := metrics.get("leakage", {}).get("verdict"):
        say()
        say(verdict)
