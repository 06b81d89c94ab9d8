"""A comparison's summary as tables, Markdown and CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from capsule_zoo.evaluation.paired import CONFIDENCE
from capsule_zoo.evaluation.scoreboard import BASELINE_TITLES

Summary = Mapping[str, Any]

UNSET = "default"
_ACCURACY = {"overall_accuracy": "OA %", "average_accuracy": "AA %", "kappa": "Kappa x100"}
_ROUTING = {
    "coupling_entropy": ("Coupling entropy", 1, 3),
    "input_dependence": ("Input dependence", 1, 4),
    "dead_capsules": ("Dead capsules %", 100, 1),
    "flip_rate": ("Flip rate %", 100, 2),
}
_SECONDS = "train_seconds"


class Table(NamedTuple):
    """Cells as text. The first ``text_columns`` hold words, and the others figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def format_varied_value(value: Any) -> str:
    """Return a value as it would be typed after ``--vary``."""
    if value is None:
        return UNSET
    return value if isinstance(value, str) else json.dumps(value)


def list_tables(summary: Summary) -> list[Table]:
    """Return the results, then those of the further tables that have something to show."""
    variants, seeds = summary["variants"], len(summary["seeds"])
    present = _figure_names(summary)
    known = {*_ACCURACY, *BASELINE_TITLES, *_ROUTING, _SECONDS}
    accuracy = _ACCURACY | {key: f"{key} OA %" for key in present if key not in known}

    finished = [variant for variant in variants if variant["finished"]]
    columns = {title: _figure(key) for key, title in accuracy.items()}
    if len(variants) > 1:
        columns[f"OA - first ({CONFIDENCE:.0%} CI)"] = _difference
    columns["Train s"] = _figure(_SECONDS, 1, 1, with_sd=False)
    columns["Parameters"] = lambda v: f"{v['parameters']:,}" if v["parameters"] else "-"
    if any(variant["finished"] < seeds for variant in variants):
        columns["Runs"] = lambda variant: f"{variant['finished']}/{seeds}"
    found = [
        _table(f"Mean ± sd over {seeds} seeds" if seeds > 1 else "One seed", columns, variants)
    ]

    if baselines := {
        title: _figure(key) for key, title in BASELINE_TITLES.items() if key in present
    }:
        each = _table("Baselines on the same splits, OA %", baselines, finished)
        is_shared = len(finished) > 1 and len({tuple(row[1:]) for row in each.rows}) == 1
        found.append(each._replace(rows=[["all", *each.rows[0][1:]]]) if is_shared else each)
    if any(key in present for key in _ROUTING):
        routing = {title: _figure(key, *form) for key, (title, *form) in _ROUTING.items()}
        found.append(_table("What the routing does", routing, finished))
    failed = [
        [f"{variant['name']}, seed {run['seed']}", run["error"]]
        for variant in variants
        for run in variant["runs"]
        if run["error"]
    ]
    return [*found, Table("Failed runs", ["Run", "Cause"], failed, 2)] if failed else found


def as_markdown(summary: Summary) -> str:
    """Return the tables, the verdict and the command."""
    lines = []
    for title, header, rows, words in list_tables(summary):
        rule = ["---"] * words + ["---:"] * (len(header) - words)
        escaped = [[_escaped(cell) for cell in row] for row in rows]
        lines += [
            f"## {title}",
            "",
            *(f"| {' | '.join(r)} |" for r in (header, rule, *escaped)),
            "",
        ]
    if summary["verdict"]:
        lines += [_escaped(summary["verdict"]), ""]
    return "\n".join([*lines, f"    {summary['command']}", ""])


def as_csv(summary: Summary) -> str:
    """Return a row for each variant, with unrounded fractions. What is missing stays empty."""
    text, names = io.StringIO(), _figure_names(summary)
    rows = []
    for variant in summary["variants"]:
        row = {"variant": variant["name"]}
        row |= {key: format_varied_value(value) for key, value in variant["options"].items()}
        row |= {"runs": variant["finished"], "parameters": variant["parameters"]}
        for part in ("mean", "low", "high"):
            row[f"difference_{part}"] = (variant["difference"] or {}).get(part)
        for name in names:
            figure = variant["figures"].get(name, {})
            row |= {f"{name}_{part}": figure.get(part) for part in ("mean", "sd")}
        rows.append(row)
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _table(
    title: str, columns: Mapping[str, Callable[[Summary], str]], variants: Sequence[Summary]
) -> Table:
    rows = [[v["name"], *(cell(v) for cell in columns.values())] for v in variants]
    return Table(title, ["Variant", *columns], rows)


def _figure_names(summary: Summary) -> list[str]:
    return list(dict.fromkeys(key for v in summary["variants"] for key in v["figures"]))


def _figure(
    key: str, scale: int = 100, digits: int = 2, *, with_sd: bool = True
) -> Callable[[Summary], str]:
    def cell(variant: Summary) -> str:
        if (figure := variant["figures"].get(key)) is None:
            return "-"
        parts = (figure["mean"], figure["sd"] if with_sd else None)
        return " ± ".join(f"{scale * part:.{digits}f}" for part in parts if part is not None)

    return cell


def _difference(variant: Summary) -> str:
    if (difference := variant["difference"]) is None:
        return "-"
    mean, low, high = (difference[part] for part in ("mean", "low", "high"))
    interval = "" if low is None else f" ({100 * low:+.2f}, {100 * high:+.2f})"
    return f"{100 * mean:+.2f}{interval}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", " ".join(text.split()))
