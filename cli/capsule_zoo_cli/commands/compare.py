"""``capsule-zoo compare``."""

from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo_cli import options as o
from capsule_zoo_cli import scene_options as s
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say, tell
from capsule_zoo_cli.progress import showing_progress

PANEL = "Train and use"


def command(
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A flag or `--set` option and its values, such as routing=dynamic,em. Repeat it "
            "for every combination. The first is the reference.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", help="Runs per variant, from --seed up; default 3.")
    ] = None,
    data: o.Data = None,
    data_dir: s.DataDir = None,
    split: o.Split = None,
    validation: o.Validation = None,
    buffer: o.Buffer = None,
    inductive: o.Inductive = None,
    labels: s.Labels = None,
    cube_key: s.CubeKey = None,
    labels_key: s.LabelsKey = None,
    axes: s.Axes = None,
    drop_bands: s.DropBands = None,
    index_base: s.IndexBase = None,
    labels_crs: s.LabelsCrs = None,
    model: o.Model = None,
    frontend: o.Frontend = None,
    routing: o.Routing = None,
    squash: o.Squash = None,
    decoder: o.Decoder = None,
    loss: o.Loss = None,
    refiner: o.Refiner = None,
    assignments: o.Set = None,
    config: o.Config = None,
    seed: o.Seed = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    precision: o.Precision = None,
    compile: o.Compile = None,
    tensorboard: o.Tensorboard = None,
    device: o.Device = None,
    backend: o.Backend = None,
    devices: o.Devices = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Its finished runs are reused; default runs/compare-DATA-N."
        ),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Carry on with a comparison, or add to it.")
    ] = None,
    force: o.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Train variants over several seeds on the same splits, and say which differ."""
    arguments = o.call_arguments(locals())
    from capsule_zoo import compare
    from capsule_zoo.reports.comparison_tables import tables
    from capsule_zoo.workflows.compare.variants import parse_vary

    arguments["vary"] = parse_vary(vary or ())
    with showing_progress() as progress:
        result = compare(**arguments, progress=progress)
    if not (summary := result.summary):  # Another process of the job prints it.
        return
    if as_json:
        print_json({"folder": str(result.folder), **summary})
    else:
        for table in tables(summary):
            say(table.title, style="bold")
            print_table(table.header, table.rows, text_columns=table.text_columns)
            say()
        if summary["verdict"]:
            say(summary["verdict"])
            say()
        say(f"Saved in {result.folder}; see report.html and comparison.md, .csv and .json")
    if failed := sum(bool(run["error"]) for row in summary["variants"] for run in row["runs"]):
        tell(f"{failed} run(s) failed. Try them again with --resume {result.folder}", style="red")
        raise typer.Exit(1)
