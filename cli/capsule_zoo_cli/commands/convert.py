"""``capsule-zoo convert``."""

from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo_cli import scene_options as reading
from capsule_zoo_cli.console import say
from capsule_zoo_cli.options import Force

PANEL = "Data"


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A cube, or a scene's name.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST.h5", help="The file to write.")],
    labels: reading.Labels = None,
    cube_key: reading.CubeKey = None,
    labels_key: reading.LabelsKey = None,
    axes: reading.Axes = None,
    drop_bands: reading.DropBands = None,
    index_base: reading.IndexBase = None,
    labels_crs: reading.LabelsCrs = None,
    data_dir: reading.DataDir = None,
    force: Force = False,
) -> None:
    """Write a scene and its labels as one HDF5 file, with every band and value unchanged."""
    from capsule_zoo.scenes import convert_scene

    options = reading.read_options(locals())
    scene = convert_scene(source, destination, options, data_dir=data_dir, force=force)
    rows, cols, bands = scene.shape
    labelled = (
        "no labels" if scene.labels is None else f"{(scene.labels > 0).sum():,} labelled pixels"
    )
    say(f"Wrote {destination}: {rows} rows x {cols} cols x {bands} bands, {labelled}.")
