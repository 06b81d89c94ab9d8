"""``capsule-zoo predict``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from capsule_zoo_cli import options as o
from capsule_zoo_cli import scene_options as s
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say
from capsule_zoo_cli.progress import showing_progress
from capsule_zoo_cli.results import percent

PANEL = "Train and use"


def command(
    run: o.Run,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A map (.npy .h5 .png .tif .hdr), or .csv for images."),
    ],
    confidence: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write every class's score.")
    ] = None,
    patchwise: Annotated[
        bool, typer.Option("--patchwise", help="Turn whole-scene inference off.")
    ] = False,
    allow_unfamiliar: Annotated[
        bool,
        typer.Option(
            "--allow-unfamiliar",
            help="Go on even if the spectra lie far from the training scene's.",
        ),
    ] = False,
    data: o.Data = None,
    data_dir: s.DataDir = None,
    cube_key: s.CubeKey = None,
    axes: s.Axes = None,
    drop_bands: s.DropBands = None,
    refiner: o.Refiner = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="An option of the refiner, such as refiner.radius=4; repeatable.",
            rich_help_panel="Components",
        ),
    ] = None,
    device: o.Device = None,
    backend: o.Backend = None,
    devices: o.Devices = None,
    force: o.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Give a class to every pixel of a scene, or to every image."""
    arguments = o.with_refiner_options(o.call_arguments(locals()))
    from capsule_zoo import predict

    with showing_progress() as progress:
        summary = predict(**arguments, progress=progress)
    if not summary:  # Another process of the job prints it.
        return
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    classes = summary["classes"]
    unit = "pixels" if "shape" in summary else "images"
    total = sum(row[unit] for row in classes) or 1
    has_area = classes[0].get("area_m2") is not None
    print_table(
        ["Id", "Class", unit.capitalize(), "Share %"] + ["Area (ha)"] * has_area,
        (
            [row["id"], row["name"] or "", f"{row[unit]:,}", percent(row[unit] / total)]
            + ([f"{row['area_m2'] / 1e4:,.2f}"] if has_area else [])
            for row in classes
        ),
        text_columns=2,
    )
    say()
    if summary.get("no_data"):
        say(f"Pixels without data, which hold 0: {summary['no_data']:,}")
    if unit == "pixels" and not has_area:
        say("Areas are not shown, as the scene gives no single pixel size on the ground.")
    say(f"Saved as {summary['out']}")
