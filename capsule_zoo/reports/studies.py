"""A study's table as JSON, Markdown, LaTeX and a figure."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, begins_with, claim_outputs, write_json, write_text
from capsule_zoo.evaluation.scoreboard import CONFIDENCE, Values, paired_difference
from capsule_zoo.maps.figure import new_figure, save_figure
from capsule_zoo.registry.config import FORMAT_VERSION, require_format
from capsule_zoo.reports.comparison import Table, format_markdown
from capsule_zoo.runs.folder import is_figure

_MARK = "Written by capsule-zoo."
_LATEX = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$"}


@dataclass(frozen=True)
class Row:
    """What names a row, its fractions for each seed by column, and further cells as text."""

    labels: list[str]
    scores: Mapping[str, Values]
    costs: dict[str, str]


@dataclass(frozen=True)
class Study:
    """A table, with what was asked for and any results that have no files of their own."""

    request: dict[str, Any]
    header: list[str]
    rows: list[Row]
    note: str
    trials: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The titles of the scores."""
        return list(dict.fromkeys(title for row in self.rows for title in row.scores))

    def tabulate(self) -> Table:
        """Return the cells as text, under a title that says how to read them."""
        costs = list(dict.fromkeys(title for row in self.rows for title in row.costs))
        seeds = max((len(v) for row in self.rows for v in row.scores.values()), default=0)
        cells = [
            row.labels
            + [_format_scores(row.scores.get(title), seeds) for title in self.columns]
            + [row.costs.get(title, "-") for title in costs]
            for row in self.rows
        ]
        reading = (
            f"Mean ± {CONFIDENCE:.0%} interval over {seeds} seeds." if seeds > 1 else "One seed."
        )
        header = self.header + self.columns + costs
        return Table(f"{self.note} {reading}", header, cells, len(self.header))


@contextmanager
def claim_study(folder: Path, name: str) -> Iterator[Any]:
    """Hold a study's files, which are ours to replace. Yield its earlier JSON, if there is one."""
    tests = {
        "json": begins_with(rb'\{\n  "format_version": \d+,\n  "request":'),
        "md": begins_with(f"<!-- {_MARK}".encode()),
        "tex": begins_with(f"% {_MARK}".encode()),
        "png": is_figure,
    }
    path = folder / f"{name}.json"
    with claim_outputs([Output(folder / f"{name}.{k}", t) for k, t in tests.items()], force=True):
        try:
            earlier = json.loads(path.read_text("utf-8")) if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path}: is damaged ({error}). Remove it, and run again.") from error
        if earlier:
            require_format(earlier["format_version"], path)
        yield earlier


def write_study(folder: Path, name: str, study: Study) -> Study:
    """Write the four files, and return the study."""
    write_json(folder / f"{name}.json", {"format_version": FORMAT_VERSION, **asdict(study)})
    if study.rows:
        table = study.tabulate()
        markdown = f"<!-- {_MARK} -->\n\n{table.title}\n\n{format_markdown(table)}\n"
        write_text(folder / f"{name}.md", markdown)
        write_text(folder / f"{name}.tex", _format_latex(table))
        save_figure(_draw_scores(study), folder / f"{name}.png")
    return study


def _estimate(values: Values | None) -> dict[str, Any] | None:
    return paired_difference(values, [0.0] * len(values)) if values else None


def _format_scores(values: Values | None, seeds: int) -> str:
    if (found := _estimate(values)) is None:
        return "failed" if values else "-"
    reach = "" if found["low"] is None else f" ± {100 * (found['mean'] - found['low']):.1f}"
    fewer = f" ({found['pairs']}/{seeds} runs)" if found["pairs"] < seeds else ""
    return f"{100 * found['mean']:.1f}{reach}{fewer}"


def _format_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\~^±&%$#_{}]", lambda sign: _LATEX.get(sign[0], "\\" + sign[0]), text)

    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    lines = [
        f"% {_MARK} It needs the package booktabs.",
        r"\begin{table*}\centering\small",
        rf"\caption{{{escape(table.title)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _draw_scores(study: Study) -> Figure:
    """A panel for each column, with each seed as a dot and the interval as a line."""
    rows, columns = study.rows, study.columns
    with new_figure(2 + 2.8 * len(columns), 1.2 + 0.25 * len(rows), "constrained") as figure:
        panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
        for axes, title in zip(panels, columns, strict=True):
            for place, row in enumerate(rows):
                if found := _estimate(row.scores.get(title)):
                    seeds = [100 * value for value in row.scores[title] if value is not None]
                    axes.plot(seeds, [place] * len(seeds), ".", color="0.5")
                    reach = 0 if found["low"] is None else 100 * (found["mean"] - found["low"])
                    axes.errorbar(100 * found["mean"], place, xerr=reach, fmt="|", color="C0")
            axes.set(title=title, xlabel=study.note.partition("%")[0] + "%")
            axes.grid(color="0.92")
        panels[0].set_yticks(range(len(rows)), [", ".join(row.labels) for row in rows])
        panels[0].set(ylim=(len(rows) - 0.5, -0.5), ylabel=", ".join(study.header))
    return figure
