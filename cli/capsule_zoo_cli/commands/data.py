"""``inspect``, ``convert`` and ``fetch``."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsule_zoo.registry import load_component
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import format_shape, offer_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, argument

commands = Commands("Data")

_READING = (shared.ONE_LABEL_FILE, *shared.READING_LABELS, *shared.READING_CUBE, shared.DATA_DIR)


@commands.add(
    "inspect",
    argument("file", "A cube, band files, a label map or a scene's name."),
    *_READING,
    shared.JSON,
)
def inspect(file: str, data_dir: Path | None = None, **reading: Any) -> None:
    """Show what is in a file and how it will be read."""
    from capsule_zoo.scenes import ReadOptions, inspect_scene

    found = inspect_scene(file, ReadOptions(**reading), data_dir=data_dir)
    offer_json(found)
    for title, text in (*_list_facts(found), _describe_labels(found)):
        say(f"{title:<13}{text}")
    say()
    if len(found["arrays"]) > 1:
        arrays = [(a["name"], format_shape(a["shape"]), a["dtype"]) for a in found["arrays"]]
        print_table(("Array", "Shape", "Type"), arrays, text_columns=3)
    if "bands" in found:
        bands = [_band_row(band, found["wavelengths"]) for band in found["bands"]]
        print_table(("Band", "Name", "Min", "Max", "No-data"), bands, text_columns=2)
    labels = found["labels"] or found.get("as_labels")
    if labels and labels["classes"]:
        classes = [(c["id"], c["name"] or "", f"{c['pixels']:,}") for c in labels["classes"]]
        print_table(("Id", "Class", "Pixels"), classes, text_columns=2)


@commands.add(
    "convert",
    argument("source", "A cube, or a scene's name.", metavar="SRC"),
    argument("destination", "The file to write.", Path, metavar="DEST.h5"),
    *_READING,
    shared.FORCE,
)
def convert(
    source: str, destination: Path, data_dir: Any = None, force: bool = False, **reading: Any
) -> None:
    """Write a scene and its labels as one HDF5 file, with every band and value unchanged."""
    from capsule_zoo.scenes import ReadOptions, convert_scene

    options = ReadOptions(**reading)
    scene = convert_scene(source, destination, options, data_dir=data_dir, force=force)
    rows, cols, bands = scene.shape
    count = "no labels" if scene.labels is None else f"{(scene.labels > 0).sum():,} labelled pixels"
    say(f"Wrote {destination}: {rows} rows x {cols} cols x {bands} bands, {count}.")


@commands.add("fetch", argument("name", "From `capsule-zoo list dataset`."), shared.DATA_DIR)
def fetch(name: str, data_dir: Path | None = None) -> None:
    """Download a named data set, check it, and print where its files are."""
    paths = load_component("dataset", name)(data_dir).fetch()
    if not paths:
        tell(f"{name} needs no download.")
    for path in paths:
        say(str(path))


def _band_row(band: dict[str, Any], wavelengths: list[float] | None) -> tuple[str, ...]:
    name = band["name"] or (f"{wavelengths[band['band'] - 1]:g} nm" if wavelengths else "")
    low, high = ("" if band[end] is None else f"{band[end]:g}" for end in ("min", "max"))
    return str(band["band"]), name, low, high, f"{band['nodata_share']:.2%}"


def _describe_labels(found: dict[str, Any]) -> tuple[str, str]:
    labels = found["labels"] or found["as_labels"]
    if not labels:
        return "Labels", "none; to train, pass --labels"
    counts = f"{len(labels['classes'])} classes on {labels['pixels']:,} pixels"
    if found["labels"]:
        return "Labels", f"{counts}, from {labels['source']}"
    return "As labels", f"{counts}, if it is passed to --labels"


def _list_facts(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from capsule_zoo.scenes.georeference import crs_name

    rows, cols, bands = found["shape"]
    if found["kind"] == "labels":
        yield "File", f"{found['source']} (labels only: pass it to --labels)"
        yield "Size", f"{rows} rows x {cols} cols, {found['dtype']}"
        return
    yield "Scene", f"{found['source']} ({found['reader']})"
    yield "Size", f"{rows} rows x {cols} cols x {bands} band{'s' * (bands > 1)}, {found['dtype']}"
    if found["cube_key"]:
        yield "Cube", f"'{found['cube_key']}', stored as {found['axes']}"
    yield "Wavelengths", f"{_span(found['wavelengths'])} nm" if found["wavelengths"] else "unknown"
    yield "Bad bands", found["bad_bands"] or "none"
    if found["nodata"] is not None:
        yield "No-data", str(found["nodata"]).removesuffix(".0")
    else:
        has_gaps = any(band["nodata_share"] for band in found["bands"])
        yield "No-data", "in some pixels: see each band's share" if has_gaps else "none"
    if (scaling := f"{_span(found['scale'])} + {_span(found['offset'])}") != "1 + 0":
        yield "Scaling", f"stored x {scaling}"
    if found["transform"] is None:
        yield "Map", "not georeferenced"
        return
    x, x_col, x_row, y, y_col, y_row = found["transform"]
    size = f"{math.hypot(x_col, y_col):g} x {math.hypot(x_row, y_row):g}"
    system = crs_name(found["crs"]) if found["crs"] else "unnamed system"
    rotated = ", rotated" if x_row or y_col else ""
    yield "Map", f"{system}; corner at {x:.10g}, {y:.10g}; pixels of {size}{rotated}"


def _span(values: float | list[float]) -> str:
    low, high = (min(values), max(values)) if isinstance(values, list) else (values, values)
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
