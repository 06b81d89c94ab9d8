"""``capsule-zoo inspect``."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from capsule_zoo_cli import scene_options as reading
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say

PANEL = "Data"


def command(
    file: Annotated[str, typer.Argument(help="A cube, band files, a label map or a scene's name.")],
    labels: reading.Labels = None,
    cube_key: reading.CubeKey = None,
    labels_key: reading.LabelsKey = None,
    axes: reading.Axes = None,
    drop_bands: reading.DropBands = None,
    index_base: reading.IndexBase = None,
    labels_crs: reading.LabelsCrs = None,
    data_dir: reading.DataDir = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what is in a file and how it will be read."""
    from capsule_zoo.scenes import inspect_scene

    found = inspect_scene(file, reading.read_options(locals()), data_dir=data_dir)
    if as_json:
        print_json(found)
        return
    for title, text in _facts(found):
        say(f"{title:<13}{text}")
    if len(found["arrays"]) > 1:
        say()
        arrays = [
            (a["name"], " x ".join(map(str, a["shape"])), a["dtype"]) for a in found["arrays"]
        ]
        print_table(("Array", "Shape", "Type"), arrays, text_columns=3)
    if "bands" in found:
        say()
        bands = [_band_row(band, found["wavelengths"]) for band in found["bands"]]
        print_table(("Band", "Name", "Min", "Max", "No-data"), bands, text_columns=2)
    shown = found["labels"] or found.get("as_labels")
    if shown and shown["classes"]:
        say()
        classes = [(c["id"], c["name"] or "", f"{c['pixels']:,}") for c in shown["classes"]]
        print_table(("Id", "Class", "Pixels"), classes, text_columns=2)


def _band_row(band: dict[str, Any], wavelengths: list[float] | None) -> tuple[str, ...]:
    name = band["name"] or (f"{wavelengths[band['band'] - 1]:g} nm" if wavelengths else "")
    low, high = ("" if band[end] is None else f"{band[end]:g}" for end in ("min", "max"))
    return str(band["band"]), name, low, high, f"{band['nodata_share']:.2%}"


def _facts(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rows, cols, bands = found["shape"]
    if found["kind"] == "labels":
        yield "File", f"{found['source']} (labels only: pass it to --labels)"
        yield "Size", f"{rows} rows x {cols} cols, {found['dtype']}"
    else:
        yield "Scene", f"{found['source']} ({found['reader']})"
        yield (
            "Size",
            f"{rows} rows x {cols} cols x {bands} band{'s' * (bands > 1)}, {found['dtype']}",
        )
        yield from _cube_facts(found)
    if labels := found["labels"]:
        yield "Labels", f"{_counts(labels)}, from {labels['source']}"
    elif labels := found["as_labels"]:
        yield "As labels", f"{_counts(labels)}, if it is passed to --labels"
    else:
        yield "Labels", "none; to train, pass --labels"


def _counts(labels: dict[str, Any]) -> str:
    return f"{len(labels['classes'])} classes on {labels['pixels']:,} pixels"


def _cube_facts(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from capsule_zoo.scenes.georeference import crs_name

    if found["cube_key"]:
        yield "Cube", f"'{found['cube_key']}', stored as {found['axes']}"
    yield "Wavelengths", f"{_span(found['wavelengths'])} nm" if found["wavelengths"] else "unknown"
    yield "Bad bands", found["bad_bands"] or "none"
    yield "No-data", "none" if found["nodata"] is None else str(found["nodata"]).removesuffix(".0")
    if (found["scale"], found["offset"]) != (1, 0):
        yield "Scaling", f"stored x {_span(found['scale'])} + {_span(found['offset'])}"
    if found["transform"] is None:
        yield "Map", "not georeferenced"
        return
    x, x_col, x_row, y, y_col, y_row = found["transform"]
    size = f"{abs(complex(x_col, y_col)):g} x {abs(complex(x_row, y_row)):g}"
    system = crs_name(found["crs"]) if found["crs"] else "unnamed system"
    rotated = ", rotated" if x_row or y_col else ""
    yield "Map", f"{system}; corner at {x:.10g}, {y:.10g}; pixels of {size}{rotated}"


def _span(values: float | list[float]) -> str:
    low, high = (min(values), max(values)) if isinstance(values, list) else (values, values)
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
