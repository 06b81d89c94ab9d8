"""A comparison's report.html."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from capsule_zoo._base.files import StrPath
from capsule_zoo.reports.comparison_tables import list_tables
from capsule_zoo.reports.pages.charts import strip_chart
from capsule_zoo.reports.pages.privacy import hide_comparison_folders
from capsule_zoo.reports.pages.rendering import write_page


def write_comparison_report(path: StrPath, summary: Mapping[str, Any]) -> None:
    """Write one page from what comparison.json holds."""
    summary = hide_comparison_folders(summary)
    variants = summary["variants"]
    sources = {PurePath(variant["data"]).name for variant in variants if variant["data"]}
    subject = ", ".join(summary["varied"]) or "seeds"
    accuracies: dict[str, Any] = {}
    gains: dict[str, Any] = {}
    for variant in variants:
        if figure := variant["figures"].get("overall_accuracy"):
            accuracies[variant["name"]] = figure["values"], []
        if gain := variant["difference"]:
            gains[variant["name"]] = [gain["mean"]], [gain["low"], gain["high"]]
    write_page(
        path,
        "comparison",
        title=f"Comparing {subject}" + (f" on {sources.pop()}" if len(sources) == 1 else ""),
        summary=summary,
        tables=list_tables(summary),
        accuracies=strip_chart(accuracies),
        gains=strip_chart(gains, rules=[0.0]),
    )
