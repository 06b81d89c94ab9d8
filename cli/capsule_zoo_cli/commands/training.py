"""``train`` and ``compare``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import capsule_zoo as cz
from capsule_zoo._base.text import percent
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import print_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, option
from capsule_zoo_cli.progress import call_with_progress

commands = Commands("Train and use")

_DATA = (shared.DATA, shared.DATA_DIR, *shared.READING_LABELS, *shared.READING_CUBE)
_RECIPE = (*shared.SPLITTING, shared.MODEL, *shared.PARTS, shared.REFINER, *shared.TRAINING)
_MACHINE = (shared.DEVICE, shared.BACKEND, shared.DEVICES)
_RUN_OPTIONS = (*_DATA, *_RECIPE, *_MACHINE, shared.FORCE, shared.JSON)


@commands.add(
    "train",
    option("--out", "DIR", "The run folder; by default runs/MODEL-DATA-N.", Path),
    option("--resume", "DIR", "Carry on with an unfinished run.", Path),
    *_RUN_OPTIONS,
)
def train(as_json: bool, **arguments: Any) -> None:
    """Train a model, test it, and write a run folder."""
    from capsule_zoo.training.launch import is_main_process

    result = call_with_progress(cz.train, arguments)
    metrics = result.metrics
    if not is_main_process():
        return
    if as_json:
        print_json({"run": str(result.folder), **metrics})
        return
    print_metrics(metrics)
    say(
        f"Trained {metrics['parameters']:,} parameters on {metrics['samples']['train']:,} samples "
        f"in {metrics['train_seconds']:.0f} s ({metrics['device']}, backend {metrics['backend']})."
    )
    pictures = [name for name in ("report.html", "map.png") if (result.folder / name).exists()]
    say(f"Saved in {result.folder}" + (f"; see {' and '.join(pictures)}" if pictures else ""))


@commands.add(
    "compare",
    option(
        "--vary",
        "KEY=A,B",
        "A flag or `--set` option and its values, such as routing=dynamic,em. Repeat it for every "
        "combination. The first is the reference.",
        list[str],
    ),
    option("--seeds", "N", "Runs per variant, from --seed up; default 3.", int),
    option("--out", "DIR", "Its finished runs are reused; default runs/compare-DATA-N.", Path),
    option("--resume", "DIR", "Carry on with a comparison, or add to it.", Path),
    *_RUN_OPTIONS,
)
def compare(as_json: bool, vary: Sequence[str] = (), **arguments: Any) -> None:
    """Train variants over several seeds on the same splits, and say which differ."""
    from capsule_zoo.reports.comparison_tables import list_tables
    from capsule_zoo.workflows.compare.variants import parse_vary

    result = call_with_progress(cz.compare, arguments | {"vary": parse_vary(vary)})
    summary = result.summary
    if not summary:  # Another process of the job prints it.
        return
    if as_json:
        print_json({"folder": str(result.folder), **summary})
    else:
        for table in list_tables(summary):
            say(table.title, style="bold")
            print_table(table.header, table.rows, text_columns=table.text_columns)
        if summary["verdict"]:
            say(f"{summary['verdict']}\n")
        say(f"Saved in {result.folder}; see report.html and comparison.md, .csv and .json")
    if failed := sum(bool(run["error"]) for row in summary["variants"] for run in row["runs"]):
        tell(f"{failed} run(s) failed. Try them again with --resume {result.folder}", style="red")
        raise typer.Exit(1)


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Print accuracy by class, then overall beside the baselines, then what that means."""
    from capsule_zoo.evaluation.metrics import FIGURES
    from capsule_zoo.evaluation.scoreboard import (
        describe_better_baseline,
        list_figures,
        list_scores,
    )

    test = metrics["test"]
    if test is None:
        say("Every label was used for training, so no accuracy is reported.\n")
        return
    classes = [
        (row["id"], row["name"], f"{row['samples']:,}", percent(row["accuracy"]))
        for row in test["per_class"]
    ]
    print_table(("Id", "Class", "Tested", "Accuracy %"), classes, text_columns=2)
    scores = [
        (title, *(percent(score[key]) for key in FIGURES))
        for title, score in list_scores(metrics).items()
    ]
    print_table((f"On {test['samples']:,} test samples", *FIGURES.values()), scores)
    if warning := describe_better_baseline(metrics["model"], list_figures(metrics)):
        say(f"{warning}\n", style="bold")
    if "leakage" in metrics:
        say(f"{metrics['leakage']['verdict']}\n")
