"""The experiments that end in a table for a paper."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import call_with_progress, offer_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, option, switch

if TYPE_CHECKING:
    from capsule_zoo.reports.studies import Study

commands = Commands("Studies")

_SEEDS = option("--seeds", "N", "Runs of each model; default 3.", int)
_TABLE, _VIEWPOINTS = Path("runs/routing-table"), Path("runs/viewpoints")


@commands.add(
    "routing-table",
    option("--out", "DIR", "Its finished runs are reused.", Path, default=_TABLE),
    option(
        "--routing",
        "NAME",
        "Train only this row, and keep the folder's others; repeatable. Default: all installed.",
        list[str],
        name="routings",
    ),
    option(
        "--task",
        "NAME",
        "fashion-mnist, distorted-digits or synthetic-viewpoints; repeatable. Default: all.",
        list[str],
        name="tasks",
    ),
    _SEEDS,
    option("--steps", "N", "The budget of every run; default 800.", int),
    shared.DATA_DIR,
    shared.DEVICE,
    shared.DEVICES,
    switch("--force", "Train the named rows again."),
    shared.JSON,
)
def routing_table(**arguments: Any) -> None:
    """Compare the routings, one and three layers deep, with a CNN of equal size."""
    from capsule_zoo.workflows.studies.routing_table import make_routing_table

    study, folder = call_with_progress(make_routing_table, arguments), arguments["out"]
    if study is None:  # Another process of the job prints it.
        return
    _print_study(study, folder / "table")
    if failures := sorted(folder.glob("*/*/*/seed-*/error.txt")):
        tell(f"{len(failures)} run(s) failed or collapsed. See {failures[0]}", style="red")
        raise typer.Exit(1)


@commands.add(
    "viewpoints",
    option("--out", "DIR", "Its finished pairs are reused.", Path, default=_VIEWPOINTS),
    option("--data", "NAME", "synthetic-toys (the default) or smallnorb."),
    shared.DATA_DIR,
    option("--model", "NAME", "The capsule model, or a YAML file; default matrix-capsnet."),
    option("--routing", "NAME", "Swap its routing."),
    shared.set_option("Any option of the capsule model or the data set"),
    _SEEDS,
    option("--epochs", "N", "The most that either model trains; default 10.", int),
    shared.DEVICE,
    *shared.OUTPUT,
)
def viewpoints(**arguments: Any) -> None:
    """Stop capsules and a CNN at equal accuracy on familiar views, and test them on new ones."""
    from capsule_zoo.workflows.studies.viewpoints import run_viewpoint_test

    _print_study(call_with_progress(run_viewpoint_test, arguments), arguments["out"] / "viewpoints")


def _print_study(study: "Study", stem: Path) -> None:
    table = study.tabulate()
    offer_json(asdict(study))
    print_table(table.header, table.rows, text_columns=table.text_columns)
    say(f"{table.title}\n\nSaved as {stem}.md, .tex, .png and .json")
