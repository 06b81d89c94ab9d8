"""``train`` and ``compare``, and what is done with a saved run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import capsule_zoo as cz
from capsule_zoo._base.errors import InputError
from capsule_zoo._base.text import percent
from capsule_zoo.registry.config import sections_from
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import call_with_progress, offer_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, argument, in_panel, option, switch

commands = Commands("Train and use")

DATA = (shared.DATA, shared.LABELS, shared.DATA_DIR, *shared.READING_LABELS, *shared.READING_CUBE)
_RECIPE = (*shared.SPLITTING, shared.MODEL, *shared.PARTS, shared.REFINER, *shared.TRAINING)
_MACHINE = (shared.DEVICE, shared.BACKEND, shared.DEVICES)
_RUN_OPTIONS = (*DATA, *_RECIPE, *_MACHINE, shared.LEGEND, *shared.OUTPUT)
_RUN = argument("run", "A run folder, or its model.safetensors.", Path)
CUBE = (shared.DATA, shared.DATA_DIR, *shared.READING_CUBE)
CLASSIFYING = (
    switch("--allow-unfamiliar", "Go on even if the spectra lie far from the training scene's."),
    shared.REFINER,
    *in_panel("Components", shared.set_option("A refiner's option, such as refiner.radius=4")),
    shared.DEVICE,
    shared.BACKEND,
)


@commands.add(
    "train",
    option("--out", "DIR", "The run folder; by default runs/MODEL-DATA-N.", Path),
    option("--resume", "DIR", "Carry on with an unfinished run.", Path),
    *_RUN_OPTIONS,
)
def train(**arguments: Any) -> None:
    """Train a model, test it, and write a run folder."""
    from capsule_zoo.training.launch import is_main_process

    result = call_with_progress(cz.train, arguments)
    metrics = result.metrics
    if not is_main_process():
        return
    offer_json({"run": str(result.folder), **metrics})
    print_metrics(metrics)
    say(
        f"Trained {metrics['parameters']:,} parameters on {metrics['samples']['train']:,} samples "
        f"in {metrics['train_seconds']:.0f} s ({metrics['device']}, backend {metrics['backend']})."
    )
    pictures = [name for name in ("report.html", "map.png") if (result.folder / name).exists()]
    say(f"Saved in {result.folder}" + (f"; see {' and '.join(pictures)}" if pictures else ""))


@commands.add(
    "compare",
    option(
        "--vary",
        "KEY=A,B",
        "A flag or `--set` option and its values, such as routing=dynamic,em. Repeat it for every "
        "combination. The first is the reference.",
        list[str],
    ),
    option("--seeds", "N", "Runs per variant, from --seed up; default 3.", int),
    option("--out", "DIR", "Its finished runs are reused; default runs/compare-DATA-N.", Path),
    option("--resume", "DIR", "Carry on with a comparison, or add to it.", Path),
    *_RUN_OPTIONS,
)
def compare(vary: Sequence[str] = (), **arguments: Any) -> None:
    """Train variants over several seeds on the same splits, and say which differ."""
    from capsule_zoo.reports.comparison import list_tables
    from capsule_zoo.workflows.compare.variants import parse_vary

    result = call_with_progress(cz.compare, arguments | {"vary": parse_vary(vary)})
    summary = result.summary
    if not summary:  # Another process of the job prints it.
        return
    offer_json({"folder": str(result.folder), **summary})
    for table in list_tables(summary):
        say(table.title, style="bold")
        print_table(table.header, table.rows, text_columns=table.text_columns)
    if summary["verdict"]:
        say(f"{summary['verdict']}\n")
    say(f"Saved in {result.folder}; see report.html and comparison.md, .csv and .json")
    if failed := sum(bool(run["error"]) for row in summary["variants"] for run in row["runs"]):
        tell(f"{failed} run(s) failed. Try them again with --resume {result.folder}", style="red")
        raise typer.Exit(1)


@commands.add(
    "predict",
    _RUN,
    option(
        "--out",
        "FILE",
        "A .tif .hdr .h5 .npy or .png map; .csv for images. For several scenes, a folder or a "
        "name like `maps/{name}.hdr`.",
        default=...,
    ),
    *in_panel(
        "How far to trust a scene's map",
        option("--confidence", "FILE", "Also write every class's probability.", Path),
        switch("--raw-scores", "Write the uncalibrated scores there instead."),
        option("--mask", "FILE", "Also write 2 where unlike all training pixels, else 1.", Path),
        option("--novelty", "FILE", "Also write how unlike them; the mask is above 1.", Path),
        switch("--map-unknown", "Map those pixels as a class of their own, `unknown`."),
    ),
    shared.LEGEND,
    switch("--patchwise", "Turn whole-scene inference off."),
    *CUBE,
    *CLASSIFYING,
    shared.DEVICES,
    *shared.OUTPUT,
)
def predict(**arguments: Any) -> None:
    """Give a class to every pixel of a scene, or to every image."""
    summary = call_with_progress(cz.predict, fold_refiner_options(arguments))
    if not summary:  # Another process of the job prints it.
        return
    offer_json(summary)
    for each in summary.get("maps", [summary]):
        _print_prediction(each)
    if "shape" in each:
        say("These are pixel counts, with the map's errors. For areas, see capsule-zoo sample.")


def _print_prediction(summary: Mapping[str, Any]) -> None:
    if "name" in summary:
        say(summary["name"], style="bold")
    classes = summary["classes"]
    unit = "pixels" if "shape" in summary else "images"
    total = sum(row[unit] for row in classes) or 1
    has_area = classes[0].get("area_m2") is not None
    rows = [
        [row["id"], row["name"] or "", f"{row[unit]:,}", percent(row[unit] / total)]
        + ([f"{row['area_m2'] / 1e4:,.2f}"] if has_area else [])
        for row in classes
    ]
    header = ["Id", "Class", unit.capitalize(), "Share %"] + ["Counted ha"] * has_area
    print_table(header, rows, text_columns=2)
    if summary.get("no_data"):
        say(f"Pixels without data, which hold 0: {summary['no_data']:,}")
    if "unknown" in summary:
        share = percent(summary["unknown"] / total)
        say(f"Pixels unlike all training pixels: {summary['unknown']:,} ({share}%)")
    if unit == "pixels" and not has_area:
        say("Hectares are not shown, as the scene gives no single pixel size on the ground.")
    say(f"Saved as {summary['out']}" + "\n" * ("name" in summary))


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
    *CUBE,
    *shared.OUTPUT,
)
def explain(**arguments: Any) -> None:
    """Draw a saved run's reconstructions, perturbations, couplings, votes and band-importance."""
    result = call_with_progress(cz.explain, arguments)
    offer_json(result)
    for path in result["written"].values():
        say(f"Saved {path}")
    for name, reason in result["skipped"].items():
        say(f"No {name}: {reason}")


@commands.add(
    "export",
    _RUN,
    option("--out", "FILE", "The .onnx file to write.", Path, default=...),
    *shared.OUTPUT,
)
def export(**arguments: Any) -> None:
    """Export a saved run to ONNX, preprocessing included."""
    result = call_with_progress(cz.export_onnx, arguments)
    offer_json(result)
    say("Input: float32 (batch, {}, {}, {}). Output: scores.".format(*result["input_shape"]))
    say(f"onnxruntime agrees with PyTorch to {result['difference']:.0e}. Saved as {result['out']}")


def fold_refiner_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Make ``--set`` part of ``refiner``: all else about a saved run is fixed."""
    sections = sections_from(arguments.pop("options", {}))
    if others := sorted(set(sections) - {"refiner"}):
        raise InputError(f"--set {others[0]}.*: a saved run takes only refiner.* options.")
    if sections:
        arguments["refiner"] = {"name": arguments.get("refiner"), **sections["refiner"]}
    return arguments


def print_metrics(metrics: Mapping[str, Any], *, by_class: bool = True) -> None:
    """Print accuracy by class, then overall beside the baselines, then what that means."""
    from capsule_zoo.evaluation import scoreboard

    test = metrics["test"]
    if test is None:
        say("No label was left to test on, so no accuracy is reported.\n")
        return
    classes = [
        (row["id"], row["name"], f"{row['samples']:,}", percent(row["accuracy"]))
        for row in test["per_class"]
    ]
    if by_class:
        print_table(("Id", "Class", "Tested", "Accuracy %"), classes, text_columns=2)
    scenes = [
        (
            row["name"],
            *(f"{row['samples'][side]:,}" for side in ("train", "test")),
            percent(row["overall_accuracy"]),
        )
        for row in metrics.get("scenes", ())
    ]
    if len(scenes) > 1:
        print_table(("Scene", "Trained", "Tested", "Accuracy %"), scenes)
    scores = [
        (title, *(percent(score[key]) for key in scoreboard.FIGURES))
        for title, score in scoreboard.list_scores(metrics).items()
    ]
    print_table((f"On {test['samples']:,} test samples", *scoreboard.FIGURES.values()), scores)
    figures = scoreboard.list_figures(metrics)
    if warning := scoreboard.describe_better_baseline(metrics["model"], figures):
        say(f"{warning}\n", style="bold")
    if "leakage" in metrics:
        say(f"{metrics['leakage']['verdict']}\n")
    if sure := metrics.get("reliability", {}).get("map"):
        say(
            f"Confidence averages {sure['confidence']:.1%} on the test pixels, with a calibration "
            f"error of {percent(sure['calibration_error'])} points.\n"
        )
