"""``evaluate``, ``predict``, ``explain`` and ``export``: what is done with a saved run."""

from pathlib import Path
from typing import Any

import capsule_zoo as cz
from capsule_zoo._base.errors import InputError
from capsule_zoo._base.text import percent
from capsule_zoo.registry.config import sections_from
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.commands.training import print_metrics
from capsule_zoo_cli.console import print_json, print_table, say
from capsule_zoo_cli.declaring import Commands, argument, in_panel, option, switch
from capsule_zoo_cli.progress import call_with_progress

commands = Commands("Train and use")

_RUN = argument("run", "A run folder, or its model.safetensors.", Path)
_DATA = (shared.DATA, shared.DATA_DIR, *shared.READING_CUBE)
_CLASSIFYING = (
    switch("--allow-unfamiliar", "Go on even if the spectra lie far from the training scene's."),
    shared.REFINER,
    *in_panel("Components", shared.set_option("A refiner's option, such as refiner.radius=4")),
    shared.DEVICE,
    shared.BACKEND,
)


@commands.add(
    "evaluate",
    _RUN,
    switch("--assume-unseen", "Do not look for training samples in --data."),
    *_DATA,
    *shared.READING_LABELS,
    *_CLASSIFYING,
    shared.JSON,
)
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Test a saved run, on its own test set or on other data."""
    metrics = call_with_progress(cz.evaluate, _fold_refiner_options(arguments))
    if as_json:
        print_json(metrics)
        return
    print_metrics(metrics)
    for key, why in (("trained_on", "were trained on"), ("no_data", "have no data")):
        if count := metrics["left_out"][key]:
            say(f"Not scored: {count:,} labelled samples that {why}.")


@commands.add(
    "predict",
    _RUN,
    option("--out", "FILE", "A .tif .hdr .h5 .npy or .png map; .csv for images.", default=...),
    option("--confidence", "FILE", "Also write every class's score.", Path),
    switch("--patchwise", "Turn whole-scene inference off."),
    *_DATA,
    *_CLASSIFYING,
    shared.DEVICES,
    shared.FORCE,
    shared.JSON,
)
def predict(as_json: bool, **arguments: Any) -> None:
    """Give a class to every pixel of a scene, or to every image."""
    summary = call_with_progress(cz.predict, _fold_refiner_options(arguments))
    if not summary:  # Another process of the job prints it.
        return
    if as_json:
        print_json(summary)
        return
    classes = summary["classes"]
    unit = "pixels" if "shape" in summary else "images"
    total = sum(row[unit] for row in classes) or 1
    has_area = classes[0].get("area_m2") is not None
    rows = [
        [row["id"], row["name"] or "", f"{row[unit]:,}", percent(row[unit] / total)]
        + ([f"{row['area_m2'] / 1e4:,.2f}"] if has_area else [])
        for row in classes
    ]
    header = ["Id", "Class", unit.capitalize(), "Share %"] + ["Area (ha)"] * has_area
    print_table(header, rows, text_columns=2)
    if summary.get("no_data"):
        say(f"Pixels without data, which hold 0: {summary['no_data']:,}")
    if unit == "pixels" and not has_area:
        say("Areas are not shown, as the scene gives no single pixel size on the ground.")
    say(f"Saved as {summary['out']}")


@commands.add(
    "explain",
    _RUN,
    option("--out", "DIR", "Where to write; default RUN/explain.", Path),
    option("--only", "PICTURE", "Draw just this, such as couplings; repeatable.", list[str]),
    option(
        "--sample",
        "N|ROW,COL",
        "A test image or a pixel to show, from 0; repeatable. Default: one of each class.",
        list[str],
        name="samples",
    ),
    *_DATA,
    shared.FORCE,
    shared.JSON,
)
def explain(as_json: bool, **arguments: Any) -> None:
    """Draw a saved run's reconstructions, perturbations, couplings, votes and band-importance."""
    result = call_with_progress(cz.explain, arguments)
    if as_json:
        print_json(result)
        return
    for path in result["written"].values():
        say(f"Saved {path}")
    for name, reason in result["skipped"].items():
        say(f"No {name}: {reason}")


@commands.add(
    "export",
    _RUN,
    option("--out", "FILE", "The .onnx file to write.", Path, default=...),
    shared.FORCE,
    shared.JSON,
)
def export(as_json: bool, **arguments: Any) -> None:
    """Export a saved run to ONNX, preprocessing included."""
    result = call_with_progress(cz.export_onnx, arguments)
    if as_json:
        print_json(result)
        return
    say("Input: float32 (batch, {}, {}, {}). Output: scores.".format(*result["input_shape"]))
    say(f"onnxruntime agrees with PyTorch to {result['difference']:.0e}. Saved as {result['out']}")


def _fold_refiner_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Make ``--set`` part of ``refiner``: all else about a saved run is fixed."""
    sections = sections_from(arguments.pop("options", {}))
    if others := sorted(set(sections) - {"refiner"}):
        raise InputError(f"--set {others[0]}.*: a saved run takes only refiner.* options.")
    if sections:
        arguments["refiner"] = {"name": arguments.get("refiner"), **sections["refiner"]}
    return arguments
