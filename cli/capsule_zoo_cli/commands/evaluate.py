"""``capsule-zoo evaluate``."""

from typing import Annotated

import typer

from capsule_zoo_cli import options as o
from capsule_zoo_cli import scene_options as s
from capsule_zoo_cli.console import JsonFlag, print_json, say
from capsule_zoo_cli.progress import showing_progress
from capsule_zoo_cli.results import print_metrics

PANEL = "Train and use"


def command(
    run: o.Run,
    data: o.Data = None,
    data_dir: s.DataDir = None,
    labels: s.Labels = None,
    cube_key: s.CubeKey = None,
    labels_key: s.LabelsKey = None,
    axes: s.Axes = None,
    drop_bands: s.DropBands = None,
    index_base: s.IndexBase = None,
    labels_crs: s.LabelsCrs = None,
    refiner: o.Refiner = None,
    assignments: o.Set = None,
    allow_unfamiliar: Annotated[
        bool,
        typer.Option(
            "--allow-unfamiliar",
            help="Go on even if the spectra lie far from the training scene's.",
        ),
    ] = False,
    assume_unseen: Annotated[
        bool, typer.Option("--assume-unseen", help="Do not look for training samples in --data.")
    ] = False,
    device: o.Device = None,
    backend: o.Backend = None,
    as_json: JsonFlag = False,
) -> None:
    """Test a saved run, on its own test set or on other data."""
    arguments = o.with_refiner_options(o.call_arguments(locals()))
    from capsule_zoo import evaluate

    with showing_progress() as progress:
        metrics = evaluate(**arguments, progress=progress)
    if as_json:
        print_json(metrics)
        return
    print_metrics(metrics)
    for key, why in (("trained_on", "were trained on"), ("no_data", "have no data")):
        if count := metrics["left_out"][key]:
            say(f"Not scored: {count:,} labelled samples that {why}.")
