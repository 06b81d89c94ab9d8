"""A comparison's summary as tables, a page, Markdown and CSV."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from capsule_zoo._base.files import StrPath
from capsule_zoo._base.text import as_spreadsheet_text
from capsule_zoo.evaluation.scoreboard import BASELINE_TITLES, CONFIDENCE, FIGURES, judge_variants
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.reports.pages.rendering import strip_chart, write_page

Summary = Mapping[str, Any]

UNSET = "default"
# The title, scale and decimal places of each diagnostic.
_ROUTING = {
    "coupling_entropy": ("Coupling entropy", 1, 3),
    "input_dependence": ("Input dependence", 1, 4),
    "dead_capsules": ("Dead capsules %", 100, 1),
    "flip_rate": ("Flip rate %", 100, 2),
}


class Table(NamedTuple):
    """Cells as text. The first ``text_columns`` hold words, and the others figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def format_varied(value: Any) -> str:
    """Return a value as it would be typed after ``--vary``."""
    if value is None:
        return UNSET
    return value if isinstance(value, str) else json.dumps(value)


def list_tables(summary: Summary) -> list[Table]:
    """Return the results, then those of the further tables that have something to show."""
    variants, seeds = summary["variants"], len(summary["seeds"])
    present = _list_figures(summary)
    known = {*FIGURES, *BASELINE_TITLES, *_ROUTING, "train_seconds"}
    accuracies = FIGURES | {key: f"{key} OA %" for key in present if key not in known}
    results, baselines, routing = {}, {}, {}
    for variant in variants:
        name, figures = variant["name"], variant["figures"]
        results[name] = {title: _spread(figures.get(key)) for key, title in accuracies.items()}
        if len(variants) > 1:
            results[name][f"OA - first ({CONFIDENCE:.0%} CI)"] = _interval(variant["difference"])
        seconds = figures.get("train_seconds")
        results[name]["Train s"] = f"{seconds['mean']:.1f}" if seconds else "-"
        results[name]["Parameters"] = f"{variant['parameters']:,}" if figures else "-"
        if any(other["finished"] < seeds for other in variants):
            results[name]["Runs"] = f"{variant['finished']}/{seeds}"
        if figures.keys() & BASELINE_TITLES:
            keys = [key for key in present if key in BASELINE_TITLES]
            baselines[name] = {BASELINE_TITLES[key]: _spread(figures.get(key)) for key in keys}
        if figures.keys() & _ROUTING:
            routing[name] = {
                t: _spread(figures.get(k), *form) for k, (t, *form) in _ROUTING.items()
            }
    distinct = {tuple(cells.items()) for cells in baselines.values()}
    if len(baselines) > len(distinct) == 1:
        baselines = {"all": dict(distinct.pop())}
    failures = [
        [f"{variant['name']}, seed {run['seed']}", run["error"]]
        for variant in variants
        for run in variant["runs"]
        if run["error"]
    ]
    tables = [
        _tabulate(f"Mean ± sd over {seeds} seeds" if seeds > 1 else "One seed", results),
        _tabulate("Baselines on the same splits, OA %", baselines),
        _tabulate("What the routing does", routing),
        Table("Failed runs", ["Run", "Cause"], failures, 2),
    ]
    return [table for table in tables if table.rows]


def write_comparison_report(path: StrPath, summary: Summary) -> None:
    """Write one page from what comparison.json holds."""
    summary = _hide_folders(summary)
    variants = summary["variants"]
    sources = {PurePath(variant["data"]).name for variant in variants if variant["data"]}
    subject = ", ".join(summary["varied"]) or "seeds"
    scores = {v["name"]: v["figures"].get("overall_accuracy") for v in variants}
    gains = {v["name"]: v["difference"] for v in variants if v["difference"]}
    write_page(
        path,
        "comparison",
        title=f"Comparing {subject}" + (f" on {sources.pop()}" if len(sources) == 1 else ""),
        summary=summary,
        tables=list_tables(summary),
        accuracies=strip_chart({name: (s["values"], []) for name, s in scores.items() if s}),
        gains=strip_chart({k: ([g["mean"]], [g["low"], g["high"]]) for k, g in gains.items()}, [0]),
    )


def as_markdown(summary: Summary) -> str:
    """Return the tables, the verdict and the command."""
    summary, parts = _hide_folders(summary), []
    for table in list_tables(summary):
        parts += [f"## {table.title}", format_markdown(table)]
    parts += [_escape(summary["verdict"]), f"    {summary['command']}\n"]
    return "\n\n".join(filter(None, parts))


def format_markdown(table: Table) -> str:
    """Return a table's cells, with the figures aligned to the right."""
    _, header, rows, words = table
    rule = ["---"] * words + ["---:"] * (len(header) - words)
    return "\n".join(f"| {' | '.join(map(_escape, row))} |" for row in (header, rule, *rows))


def as_csv(summary: Summary) -> str:
    """Return a row for each variant, with unrounded fractions. What is missing stays empty."""
    rows = []
    for variant in summary["variants"]:
        row = {"variant": variant["name"]}
        row |= {k: as_spreadsheet_text(format_varied(v)) for k, v in variant["options"].items()}
        row |= {"runs": variant["finished"], "parameters": variant["parameters"]}
        for part in ("mean", "low", "high"):
            row[f"difference_{part}"] = (variant["difference"] or {}).get(part)
        for name in _list_figures(summary):
            figure = variant["figures"].get(name, {})
            row |= {f"{name}_{part}": figure.get(part) for part in ("mean", "sd")}
        rows.append(row)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def _hide_folders(summary: Summary) -> Any:
    """Like ``hide_folders``, and number the variants that only their folders told apart."""
    hidden = hide_folders(summary)
    variants = hidden["variants"]
    if len({variant["name"] for variant in variants}) < len(variants):
        for number, variant in enumerate(variants, 1):
            variant["name"] += f" (variant {number})"
        hidden["verdict"] = judge_variants(variants, same_splits=summary["same_splits"])
    return hidden


def _list_figures(summary: Summary) -> Sequence[str]:
    return list(dict.fromkeys(key for v in summary["variants"] for key in v["figures"]))


def _tabulate(title: str, cells: Mapping[str, Mapping[str, str]]) -> Table:
    header = ["Variant", *next(iter(cells.values()), ())]
    return Table(title, header, [[name, *row.values()] for name, row in cells.items()])


def _spread(figure: Summary | None, scale: int = 100, digits: int = 2) -> str:
    parts = (figure["mean"], figure["sd"]) if figure else ()
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts if part is not None) or "-"


def _interval(difference: Summary | None) -> str:
    if difference is None:
        return "-"
    mean, low, high = (difference[part] for part in ("mean", "low", "high"))
    return f"{100 * mean:+.2f}" + ("" if low is None else f" ({100 * low:+.2f}, {100 * high:+.2f})")


def _escape(text: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", " ".join(text.split()))
