"""``sample`` and ``evaluate``: the points by which a map is judged, and the judgement."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import capsule_zoo as cz
from capsule_zoo._base.files import list_paths
from capsule_zoo._base.text import percent
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.commands import runs
from capsule_zoo_cli.console import call_with_progress, offer_json, print_table, say
from capsule_zoo_cli.declaring import Commands, argument, in_panel, option, switch

commands = Commands("Train and use")

_RUN_OR_MAP = argument("run", "A run folder, or any tool's classified raster.", Path)
_NODATA = option("--nodata", "VALUE", "A classified raster's value for no data.", float)


@commands.add(
    "sample",
    _RUN_OR_MAP,
    option("--out", "FILE", "A .gpkg or .csv to fill in; default sample.gpkg.", Path),
    option("--seed", "N", "Seeds the draw.", int),
    _NODATA,
    *in_panel(
        "Size of the sample",
        option("--standard-error", "P%", "The target for overall accuracy; default 2%."),
        option("--expected-accuracy", "P%", "A guess at it. The default, 50%, suits any map."),
        option("--points", "N", "Draw so many, in place of a target.", int),
        option("--per-class", "N", "The least for each class; default 50.", int),
    ),
    *in_panel(
        "Points for the next training",
        option("--uncertain", "N", "Propose so many instead, by default as uncertain.gpkg.", int),
        option("--within", "FILE", "Only where this mask or label file is not 0.", Path),
    ),
    *runs.CUBE,
    *runs.CLASSIFYING,
    *shared.OUTPUT,
)
def sample(**arguments: Any) -> None:
    """Draw random points to label, from which a map's accuracy and areas are estimated."""
    result = call_with_progress(cz.sample, runs.fold_refiner_options(arguments))
    offer_json(result)
    if "uncertain" in arguments:
        _print_proposal(result, arguments["run"])
        return
    rows = [
        (row["id"], row["name"], f"{row['pixels']:,}", percent(row["share"]), f"{row['points']:,}")
        for row in result["strata"]
    ]
    print_table(("Id", "Class", "Pixels", "Share %", "Points"), rows, text_columns=2)
    say(
        f"Saved {result['points']:,} points as {result['out']}. If the map is "
        f"{result['expected_accuracy']:.0%} right, they measure that with a standard error of "
        f"{result['standard_error']:.1%}."
    )
    say("Type each point's true class, by name or id, under 'class'. Then run:")
    words = ["capsule-zoo", "evaluate", arguments["run"], "--labels", result["out"]]
    words += [word for path in list_paths(arguments.get("data")) for word in ("--data", path)]
    for name in ("cube_key", "axes", "drop_bands", "refiner", "nodata"):
        value = arguments.get(name)
        if isinstance(value, dict):  # A refiner with options.
            words += [f"--set=refiner.{key}={setting}" for key, setting in value.items()]
        elif value is not None:
            words += [f"--{name.replace('_', '-')}", value]
    say(shlex.join(map(str, words)))


def _print_proposal(result: Mapping[str, Any], run: Path) -> None:
    say(
        f"Saved {result['points']:,} points as {result['out']}. Their mean confidence is "
        f"{result['confidence']:.0%}, and {result['unknown']:,} are unlike all training pixels."
    )
    say("Type the true class, by name or id, under 'class' wherever you can tell.")
    if not result["labels"]:
        say("Then copy those points, with their classes' names, into this scene's label file.")
        return
    config = (run.parent if run.is_file() else run) / "config.yaml"
    words = ["capsule-zoo", "train", "--config", str(config), "--split", "all"]
    words += [word for file in (*result["labels"], result["out"]) for word in ("--labels", file)]
    say(f"Then train:\n{shlex.join(words)}")


@commands.add(
    "evaluate",
    _RUN_OR_MAP,
    option(
        "--design",
        "KIND",
        "How the points of --labels were drawn: `stratified` by the map's classes, `random`, or "
        "`none`. The first two give areas. A file from `sample` says so itself.",
    ),
    option("--report", "FILE", "Also write the result as an .html page.", Path),
    _NODATA,
    switch("--assume-unseen", "Do not look for training samples in --data."),
    switch("--same-ids", "The labels' ids are the map's, however badly the two agree."),
    *runs.DATA,
    *runs.CLASSIFYING,
    *shared.OUTPUT,
)
def evaluate(**arguments: Any) -> None:
    """Test a saved run or any classified raster; with a random sample, estimate its areas."""
    from capsule_zoo.reports import accuracy

    result = call_with_progress(cz.evaluate, runs.fold_refiner_options(arguments))
    offer_json(result)
    for table in accuracy.list_accuracy_tables(result) if "labels" in result else ():
        say(table.title, style="bold")
        print_table(table.header, table.rows, text_columns=table.text_columns)
    if estimates := result.get("estimates"):
        overall = accuracy.format_interval(estimates["overall_accuracy"])
        say(f"Overall accuracy: {overall}%\n", style="bold")
        say(accuracy.describe_estimates(estimates))
    else:
        runs.print_metrics({"model": "The map", **result}, by_class="labels" not in result)
    for caveat in accuracy.list_caveats(result):
        say(caveat)
    if "labels" in result and not estimates:
        say(accuracy.NO_ESTIMATES)
    if "report" in arguments:
        say(f"Saved as {arguments['report']}")
