"""``capsule-zoo explain``."""

from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo_cli import options as o
from capsule_zoo_cli import scene_options as s
from capsule_zoo_cli.console import JsonFlag, print_json, say
from capsule_zoo_cli.progress import showing_progress

PANEL = "Train and use"


def command(
    run: o.Run,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write; default RUN/explain.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PICTURE",
            help="reconstructions, perturbations, couplings, votes or band-importance; repeatable.",
        ),
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(
            "--sample",
            metavar="N|ROW,COL",
            help="A test image or a pixel to show, from 0; repeatable. Default: one of each class.",
        ),
    ] = None,
    data: o.Data = None,
    data_dir: s.DataDir = None,
    cube_key: s.CubeKey = None,
    axes: s.Axes = None,
    drop_bands: s.DropBands = None,
    force: o.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw what a saved run has learned: reconstructions, poses, couplings, votes and bands."""
    arguments = o.call_arguments(locals())
    from capsule_zoo import explain

    with showing_progress() as progress:
        result = explain(**arguments, progress=progress)
    if as_json:
        print_json(result)
        return
    for path in result["written"].values():
        say(f"Saved {path}")
    for name, reason in result["skipped"].items():
        say(f"No {name}: {reason}")
