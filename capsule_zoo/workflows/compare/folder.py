"""A comparison's folder: what it was asked to do, its runs, and the summary made from them."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import (
    Claim,
    Output,
    begins_with,
    claim_outputs,
    write_json,
    write_text,
)
from capsule_zoo.evaluation.metrics import FIGURES
from capsule_zoo.evaluation.paired import paired_difference, spread, verdict
from capsule_zoo.registry.config import FORMAT_VERSION, SECTIONS, require_format
from capsule_zoo.reports.comparison_tables import as_csv, as_markdown
from capsule_zoo.reports.pages.privacy import hide_folders
from capsule_zoo.runs import folder as files
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.workflows.compare.variants import Request, Variant

REQUEST = "request.json"
SUMMARY = "comparison.json"
CSV = "comparison.csv"
MARKDOWN = "comparison.md"
DIAGNOSTICS = "diagnostics.json"
ERROR = "error.txt"

# Files may move, since the data is known by its values, and runs may continue on another machine.
_FREE = {"data.source", "data.directory", "data.labels", "data.split", "train.device"}

Settled = Mapping[str, Mapping[str, Any]]
"""By variant folder: its first seed's ``config``, and digests of its ``split`` and ``code``."""


def run_folder(variant: Variant, seed: int) -> Path:
    """Return where a run lies within the comparison."""
    return Path(variant.folder, f"seed-{seed}")


def is_complete(run: Path) -> bool:
    """Whether a run has been trained, tested and diagnosed."""
    return files.read_metrics(run) is not None and _read_diagnostics(run) is not None


def read_request(folder: Path) -> Request:
    """Return what the comparison in ``folder`` was last asked to do."""
    if not (folder / REQUEST).is_file():
        raise InputError(f"{folder}: holds no comparison to resume. Start one with --out {folder}.")
    return Request(**_record(folder)["request"])


def claim_comparison(folder: Path, *, force: bool) -> AbstractContextManager[Claim]:
    """Hold the comparison's own files. To carry on with one replaces nothing but its summaries."""
    request = Output(folder / REQUEST, begins_with(rb'\{\n  "format_version": \d+,\n  "request":'))
    goes_on = request.is_ours()

    def summary(name: str, start: bytes) -> Output:
        """Beside a request, a summary that was cut short is ours too."""
        return Output(folder / name, lambda path: goes_on and start.startswith(_head(path, start)))

    outputs = [
        request,
        summary(SUMMARY, b'{\n  "format_version"'),
        summary(CSV, b"variant,"),
        summary(MARKDOWN, b"## "),
        Output(folder / files.REPORT, files.is_comparison_page),
    ]
    return claim_outputs(outputs, force=force or goes_on, refusal=files.describe_run(folder))


def begin(folder: Path, request: Request, settled: Settled, *, force: bool) -> None:
    """Record the request, once it is plain that the runs already in ``folder`` belong to it."""
    record: dict[str, Any] = {}
    try:
        record = _record(folder) if (folder / REQUEST).exists() else {}
    except InputError:
        if not force:
            raise
    earlier, replaced = record.get("variants", {}), record.get("replaced", [])
    if force:
        replaced = sorted({*replaced, *earlier, *settled})
        _set_runs_aside(folder, replaced)
        earlier = {}
    for name, now in settled.items():
        if any(map(files.has_weights, (folder / name).glob("seed-*/"))):
            _require_same(folder, name, earlier.get(name), now)
    (folder / files.REPORT).unlink(missing_ok=True)
    record = {"request": asdict(request.anchored()), "variants": {**earlier, **settled}}
    write_json(folder / REQUEST, {"format_version": FORMAT_VERSION, **record, "replaced": replaced})


def discard_replaced(folder: Path) -> None:
    """Remove the runs that ``force`` set aside, and leave any file that the user has added."""
    for run in _list_runs(folder, _record(folder).get("replaced", [])):
        files.discard_previous(run)
        with suppress(OSError):
            run.rmdir()
            run.parent.rmdir()


def write_summary(
    folder: Path,
    request: Request,
    variants: Sequence[Variant],
    seeds: Sequence[int],
    settled: Settled,
) -> dict[str, Any]:
    """Gather what the runs have found so far, and write it as JSON, CSV and Markdown."""
    rows = [_variant_row(folder, v, seeds, settled[v.folder]["config"]) for v in variants]
    reference, *others = (row["figures"].get("overall_accuracy") for row in rows)
    for row, own in zip(rows[1:], others, strict=True):
        if own and reference:
            row["difference"] = paired_difference(own["values"], reference["values"])
    same_splits = len({facts["split"] for facts in settled.values()}) == 1
    summary = {
        "format_version": FORMAT_VERSION,
        "varied": list(request.vary),
        "seeds": list(seeds),
        "same_splits": same_splits,
        "command": request.command(),
        "verdict": verdict(rows, same_splits=same_splits),
        "variants": rows,
    }
    write_json(folder / SUMMARY, summary)
    write_text(folder / CSV, as_csv(summary))
    write_text(folder / MARKDOWN, as_markdown(hide_folders(summary)))
    return summary


def _variant_row(
    folder: Path, variant: Variant, seeds: Sequence[int], config: Mapping[str, Any]
) -> dict[str, Any]:
    runs, found, parameters = [], [], None
    for seed in seeds:
        place = run_folder(variant, seed)
        run, figures, error = folder / place, {}, None
        if metrics := files.read_metrics(run):
            figures, parameters = _figures(metrics), metrics["parameters"]
            figures |= _read_diagnostics(run) or {}
        # Another process may be just starting this run again.
        with suppress(FileNotFoundError, NotADirectoryError):
            error = (run / ERROR).read_text("utf-8", "replace").partition("\n")[0]
        runs.append({"seed": seed, "folder": place.as_posix(), "error": error})
        found.append(figures)
    names = dict.fromkeys(k for figures in found for k, v in figures.items() if v is not None)
    return {
        "name": variant.name,
        "options": variant.options,
        "model": config["model"]["name"],
        "data": config["data"]["source"],
        "split": config["data"]["split"],
        "parameters": parameters,
        "finished": sum(map(bool, found)),
        "figures": {name: spread([figures.get(name) for figures in found]) for name in names},
        "difference": None,
        "runs": runs,
    }


def _figures(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    figures = {name: metrics["test"][name] for name in FIGURES}
    for name, value in {**metrics, **metrics.get("baselines", {})}.items():
        if name != "test" and isinstance(value, Mapping) and "overall_accuracy" in value:
            figures[name] = value["overall_accuracy"]
    return figures | {"train_seconds": metrics["train_seconds"]}


def _require_same(
    folder: Path, name: str, before: Mapping[str, Any] | None, now: Mapping[str, Any]
) -> None:
    if before is None:
        difference = "unknown options"
    else:
        old, new = (_options(facts["config"]) for facts in (before, now))
        if changed := [key for key in old | new if old.get(key) != new.get(key)]:
            difference = f"{changed[0]}={old.get(changed[0])}, not {new.get(changed[0])}"
        elif not is_same_data(before["split"], now["split"]):
            difference = "other data, other labels or another split"
        elif edited := [k for k, v in before.get("code", {}).items() if now["code"].get(k) != v]:
            raise InputError(
                f"{folder / name}: holds runs made before the code of the {edited[0]} changed. "
                "Delete that folder to train this variant again, or start afresh with --force."
            )
        else:
            return
    raise InputError(
        f"{folder / name}: holds runs made with {difference}. Give the options that they had, "
        "choose another --out, or start afresh with --force."
    )


def _options(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {f"{s}.{key}": value for s in SECTIONS for key, value in config.get(s, {}).items()}
    return {key: value for key, value in found.items() if key not in _FREE}


def _record(folder: Path) -> dict[str, Any]:
    path = folder / REQUEST
    try:
        record = dict(json.loads(path.read_text("utf-8")))
        Request(**record["request"])
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path}: is damaged ({error}). Copy it again, or start afresh with --out and --force."
        ) from error
    require_format(record.get("format_version"), path)
    return record


def _list_runs(folder: Path, variants: Collection[str]) -> list[Path]:
    return [run for run in folder.glob("*/seed-*/") if run.parent.name in variants]


def _set_runs_aside(folder: Path, variants: Collection[str]) -> None:
    runs = _list_runs(folder, variants)
    for run in runs:
        with files.claim_run(run, force=True):
            pass  # Every refusal comes before any run is moved.
    for run in runs:
        with files.claim_run(run, force=True):
            for name in (DIAGNOSTICS, ERROR):
                (run / name).unlink(missing_ok=True)
            files.make_room(run)


def _read_diagnostics(run: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((run / DIAGNOSTICS).read_text("utf-8")))
    except (OSError, ValueError, TypeError):
        return None


def _head(path: Path, like: bytes) -> bytes:
    with path.open("rb") as file:
        return file.read(len(like))
