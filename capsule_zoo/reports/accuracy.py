"""What ``evaluate`` found, as tables and as a page."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, begins_with
from capsule_zoo._base.text import class_name, percent
from capsule_zoo.reports.comparison import Table
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.reports.pages.rendering import strip_chart, write_page

Result = Mapping[str, Any]

_LARGEST_MATRIX = 30
_is_report = begins_with(rb"<!doctype html>\n.{0,400}<title>Accuracy of ")
_LEFT_OUT = {"trained_on": "were trained on", "no_data": "have no data"}
_DESIGNS = {"stratified": "a stratified random sample", "random": "a simple random sample"}
NO_ESTIMATES = (
    "These are plain counts, which describe the labels and not the whole map. Areas and intervals "
    "need a probability sample: draw one with capsule-zoo sample or, if these points are one, pass "
    "--design stratified or --design random."
)


def list_accuracy_tables(result: Result) -> list[Table]:
    """Return the confusion matrix, the accuracies and, for a probability sample, the areas."""
    found = result.get("estimates") or result["test"]
    classes = found["per_class"]
    counts = [[f"{count:,}" for count in row] for row in found["confusion"]]
    matrices = [_make_matrix("Confusion matrix, in samples", classes, counts)]
    show: Callable[..., str]
    if "estimates" in result:
        shares = [list(map(percent, row)) for row in found["confusion_shares"]]
        matrices.append(_make_matrix("Confusion matrix, in % of the area", classes, shares))
        keys, show = ("users_accuracy", "producers_accuracy"), format_interval
    else:
        keys, show = ("precision", "accuracy"), percent
    rows = [[_label(c), f"{c['samples']:,}", *(show(c[key]) for key in keys)] for c in classes]
    header = ["Class", "Tested", "User's accuracy %", "Producer's accuracy %"]
    tables = matrices if len(classes) <= _LARGEST_MATRIX else []
    tables.append(Table("Accuracy", header, rows))
    return [*tables, _make_areas(found)] if "estimates" in result else tables


def describe_estimates(estimates: Result) -> str:
    """Say what the figures rest on."""
    return (
        f"Estimated from {_DESIGNS[estimates['design']]} of {estimates['samples']:,} points. "
        "Each ± is a 95% interval. Quote the estimates: the counts hold the map's errors."
    )


def list_caveats(result: Result) -> list[str]:
    """Return what was left out, and what else limits the figures."""
    reasons = _LEFT_OUT if "estimates" in result else _LEFT_OUT | {"unfilled": "have no class"}
    if "model" not in result:
        reasons = reasons | {"no_data": "lie beyond the map or on its no-data"}
    caveats = []
    for key, why in reasons.items():
        if count := result["left_out"].get(key):
            kind = "points" if key == "unfilled" else "labelled samples"
            caveats.append(f"Not scored: {count:,} {kind} that {why}.")
    return caveats + result.get("estimates", {}).get("notes", [])


def format_interval(interval: Result | None, scale: float = 100, places: int = 1) -> str:
    """Return an estimate, by default in percent, with its margin unless it is certain."""
    if interval is None:
        return "-"
    estimate = f"{scale * interval['estimate']:,.{places}f}"
    margin = max(scale * interval["margin"], 10**-places)  # It is never rounded to nothing.
    return f"{estimate} ± {margin:,.{places}f}" if interval["margin"] else estimate


def list_report_outputs(path: Path | None) -> list[Output]:
    """Return the page, if one is asked for."""
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report is a web page. Give a name that ends in .html.")
    return [] if path is None else [Output(path, _is_report)]


def write_accuracy_report(path: Path, run: str, result: Result) -> None:
    """Write one page, which leads with the areas if there are any."""
    estimates, shares = result.get("estimates"), {}
    for row in estimates["per_class"] if estimates else ():
        ends = [row["share"]["low"], row["share"]["high"]]
        shares[_label(row)] = ([row["mapped_share"]], ends)
    overall = (estimates or result["test"])["overall_accuracy"]
    write_page(
        path,
        "accuracy",
        title=f"Accuracy of {hide_folders(run)}",
        labels=hide_folders(result.get("labels")),
        estimates=estimates,
        samples=(estimates or result["test"])["samples"],
        overall=(format_interval(overall) if estimates else percent(overall)).split(" ± "),
        basis=describe_estimates(estimates) if estimates else NO_ESTIMATES,
        caveats=list_caveats(result),
        tables=list_accuracy_tables(result)[::-1],
        shares=strip_chart(shares, [0]),
    )


def _label(row: Result) -> str:
    key, name = row["id"], row["name"]
    return name if name == class_name(key, {}) else f"{key} {name}"


def _make_matrix(title: str, classes: Sequence[Result], cells: list[list[str]]) -> Table:
    header = ["True class \\ mapped as", *(str(row["id"]) for row in classes)]
    rows = [[_label(row), *line] for row, line in zip(classes, cells, strict=True)]
    return Table(title, header, rows)


def _make_areas(estimates: Result) -> Table:
    total, rows = estimates["total_ha"] or 0, []
    places = max(0, 5 - len(f"{total:.0f}"))
    for row in estimates["per_class"]:
        cells = {}
        if row["area_ha"] is not None:
            cells["Estimated area, ha"] = format_interval(row["area_ha"], 1, places)
        cells["Estimated %"] = format_interval(row["share"])
        cells["Pixels counted"] = f"{row['mapped_pixels']:,}"
        if row["mapped_ha"] is not None:
            cells["Counted ha"] = f"{row['mapped_ha']:,.{places}f}"
        cells["Counted %"] = f"{100 * row['mapped_share']:.1f}"
        rows.append([_label(row), *cells.values()])
    return Table("Area", ["Class", *cells], rows)
