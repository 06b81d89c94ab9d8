"""A comparison's report.html."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from capsule_zoo._base.files import StrPath
from capsule_zoo.reports.comparison_tables import list_tables
from capsule_zoo.reports.pages.charts import Axis
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.reports.pages.rendering import write_page

Variant = Mapping[str, Any]
Strip = tuple[str, list[float], list[float]]
"""A name, its dots, and the two ends of its interval if it has one."""


def write_comparison_report(path: StrPath, summary: Mapping[str, Any]) -> None:
    """Write one page from what comparison.json holds."""
    summary = hide_folders(summary)
    variants = summary["variants"]
    sources = {PurePath(variant["data"]).name for variant in variants if variant["data"]}
    subject = ", ".join(summary["varied"]) or "seeds"
    write_page(
        path,
        "comparison",
        title=f"Comparing {subject}" + (f" on {sources.pop()}" if len(sources) == 1 else ""),
        summary=summary,
        shared={
            key: variants[0][key]
            for key in ("model", "split")
            if {variant[key] for variant in variants} == {variants[0][key]} - {None}
        },
        tables=list_tables(summary),
        charts=[chart for chart in (_accuracies(variants), _differences(variants)) if chart],
    )


def _accuracies(variants: Sequence[Variant]) -> dict[str, Any] | None:
    rows: list[Strip] = [
        (variant["name"], [value for value in figure["values"] if value is not None], [])
        for variant in variants
        if (figure := variant["figures"].get("overall_accuracy"))
    ]
    return _strips("Overall accuracy %", "A dot for each seed.", rows, [])


def _differences(variants: Sequence[Variant]) -> dict[str, Any] | None:
    rows = [
        (variant["name"], [gap["mean"]], [] if gap["low"] is None else [gap["low"], gap["high"]])
        for variant in variants
        if (gap := variant["difference"])
    ]
    note = "Paired by seed. An interval that includes zero settles nothing."
    return _strips(f"Points gained over {variants[0]['name']}", note, rows, [0.0])


def _strips(
    title: str,
    note: str,
    rows: Sequence[Strip],
    rules: Sequence[float],
) -> dict[str, Any] | None:
    """Lay out a strip per row, with its dots and its interval, on one axis of percentages."""
    if not rows:
        return None
    every = [*rules, *(value for _, dots, ends in rows for value in (*dots, *ends))]
    axis = Axis.around([100 * value for value in every])

    def placed(fractions: Sequence[float]) -> list[float]:
        return axis.place([100 * fraction for fraction in fractions]).tolist()

    return {
        "title": title,
        "note": note,
        "ticks": axis.ticks,
        "rules": placed(rules),
        "rows": [(name, placed(dots), placed(ends)) for name, dots, ends in rows],
    }
