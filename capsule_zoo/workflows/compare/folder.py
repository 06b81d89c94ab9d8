"""A comparison's folder: what it was asked to do, its runs, and the summary made from them."""

import itertools
import json
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import (
    Output,
    begins_with,
    claim_outputs,
    name_paths,
    write_json,
    write_text,
)
from capsule_zoo.evaluation.scoreboard import (
    judge_variants,
    list_figures,
    paired_difference,
    spread,
)
from capsule_zoo.registry import config
from capsule_zoo.reports.comparison import as_csv, as_markdown, write_comparison_report
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.tasks.interface import optional_step
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.workflows.compare.code_digest import digest_code
from capsule_zoo.workflows.compare.variants import Request, Trial, Variant

REQUEST = "request.json"
SUMMARY, CSV, MARKDOWN = "comparison.json", "comparison.csv", "comparison.md"
DIAGNOSTICS, ERROR = "diagnostics.json", "error.txt"

_FIRST_BYTES = {SUMMARY: b'{\n  "format_version"', CSV: b"variant,", MARKDOWN: b"## "}
# Files may move, since the data is known by its values, and runs may continue on another machine.
_FREE = {"data.source", "data.directory", "data.labels", "data.split", "train.device"}


def read_request(folder: Path) -> Request:
    """Return what the comparison in ``folder`` was last asked to do."""
    if not (folder / REQUEST).is_file():
        raise InputError(f"{folder}: holds no comparison to resume. Start one with --out {folder}.")
    return Request(**_read_record(folder)["request"])


def keep_format_1_recipes(folder: Path, variants: list[Variant]) -> list[Variant]:
    """Give the variants of a format 1 comparison the defaults that their runs were made with."""
    configs = [folder / v.folder / f"seed-{v.seed}" / files.CONFIG for v in variants]
    is_old = [path.is_file() and begins_with(rb"format_version: 1\s")(path) for path in configs]
    if not any(is_old):
        return variants
    if not all(is_old):
        raise InputError(
            f"{folder}: was begun with the defaults of version 0.1, which a new variant would not "
            "share. Leave that out, choose another --out, or start afresh with --force."
        )
    pairs = zip(variants, configs, strict=True)
    return [replace(v, sections=config.merge(config.read_config(p), v.sections)) for v, p in pairs]


def claim_comparison(folder: Path, *, force: bool) -> AbstractContextManager[Any]:
    """Hold the comparison's own files. To carry on with one replaces nothing but its summaries."""
    request = Output(folder / REQUEST, begins_with(rb'\{\n  "format_version": \d+,\n  "request":'))
    goes_on = request.is_ours()

    def is_summary(path: Path) -> bool:
        start = _FIRST_BYTES[path.name]  # One that was cut short within these is ours too.
        return goes_on and start.startswith(path.read_bytes()[: len(start)])

    outputs = [request, Output(folder / files.REPORT, files.is_comparison_page)]
    outputs += [Output(folder / name, is_summary) for name in _FIRST_BYTES]
    return claim_outputs(outputs, force=force or goes_on, refusal=files.describe_run(folder))


@dataclass(frozen=True)
class Comparison:
    """A claimed folder, with a run folder ``<variant>/seed-<n>`` for each variant and seed."""

    folder: Path
    request: Request
    trials: list[Trial]

    @property
    def seeds(self) -> range:
        """Those that every variant gets."""
        first = self.trials[0].variant.seed
        return range(first, first + self.request.seeds)

    def begin(self, *, force: bool) -> None:
        """Record the request, once it is plain that the runs already in the folder belong to it."""
        record = {}
        with suppress(InputError) if force else nullcontext():
            record = _read_record(self.folder) if (self.folder / REQUEST).exists() else {}
        variants, replaced = record.get("variants", {}), record.get("replaced", [])
        if force:
            replaced = sorted({*replaced, *variants, *(t.variant.folder for t in self.trials)})
            _set_runs_aside(_list_runs(self.folder, replaced))
            variants = {}
        for trial in self.trials:
            name, code = trial.variant.folder, digest_code(trial.config["providers"])
            facts = {"config": trial.config, "split": trial.split, "code": code}
            has_runs = any(map(files.has_weights, _list_runs(self.folder, [name])))
            if has_runs and (change := _describe_change(variants.get(name), facts)):
                raise InputError(
                    f"{self.folder / name}: holds runs made {change}. Undo that, delete that "
                    "folder to train this variant again, or start afresh with --force."
                )
            variants[name] = facts
        (self.folder / files.REPORT).unlink(missing_ok=True)
        record = {
            "format_version": config.FORMAT_VERSION,
            "request": asdict(self.request.anchored()),
        }
        write_json(self.folder / REQUEST, record | {"variants": variants, "replaced": replaced})
        self.write_summary()

    def list_pending_runs(self) -> list[tuple[str, Path, config.Sections]]:
        """Return a name, folder and sections for each, seed by seed so that results are paired."""
        runs = []
        for seed, trial in itertools.product(self.seeds, self.trials):
            variant = trial.variant.with_option("train", "seed", seed)
            run = self.folder / variant.folder / f"seed-{seed}"
            if files.read_metrics(run) is None or _read_diagnostics(run) is None:
                runs.append((f"{variant.name}, seed {seed}", run, variant.sections))
        if kept := len(self.seeds) * len(self.trials) - len(runs):
            notice(f"{self.folder}: {kept} of {kept + len(runs)} runs are finished, and are kept.")
        # A run that was begun before goes last, in case it is what stopped the comparison.
        return sorted(runs, key=lambda run: run[1].exists())

    def write_summary(self) -> dict[str, Any]:
        """Gather what the runs have found so far, and write it as JSON, CSV and Markdown."""
        rows = [self._summarise_variant(trial) for trial in self.trials]
        reference, *others = (row["figures"].get("overall_accuracy") for row in rows)
        for row, own in zip(rows[1:], others, strict=True):
            if own and reference:
                row["difference"] = paired_difference(own["values"], reference["values"])
        same_splits = len({trial.split for trial in self.trials}) == 1
        summary = {
            "format_version": config.FORMAT_VERSION,
            "varied": list(self.request.vary),
            "seeds": list(self.seeds),
            "same_splits": same_splits,
            "command": self.request.format_command(),
            "verdict": judge_variants(rows, same_splits=same_splits),
            "variants": rows,
        }
        write_json(self.folder / SUMMARY, summary)
        write_text(self.folder / CSV, as_csv(summary))
        write_text(self.folder / MARKDOWN, as_markdown(summary))
        return summary

    def finish(self) -> dict[str, Any]:
        """Write the page, and if all went well remove the runs that ``force`` set aside."""
        summary = self.write_summary()
        if not any(run["error"] for row in summary["variants"] for run in row["runs"]):
            for run in _list_runs(self.folder, _read_record(self.folder)["replaced"]):
                files.discard_previous(run)
                with suppress(OSError):  # It holds a new run, or files of the user's.
                    run.rmdir()
                    run.parent.rmdir()
        with optional_step(files.REPORT, summary):
            write_comparison_report(self.folder / files.REPORT, summary)
        return summary

    def _summarise_variant(self, trial: Trial) -> dict[str, Any]:
        runs, found, parameters = [], [], None
        for seed in self.seeds:
            place, figures, error = f"{trial.variant.folder}/seed-{seed}", {}, None
            if metrics := files.read_metrics(self.folder / place):
                figures = list_figures(metrics) | (_read_diagnostics(self.folder / place) or {})
                parameters = metrics["parameters"]
            with suppress(OSError):
                error = (self.folder / place / ERROR).read_text("utf-8", "replace").split("\n")[0]
            runs.append({"seed": seed, "folder": place, "error": error})
            found.append(figures)
        names = dict.fromkeys(k for figures in found for k, v in figures.items() if v is not None)
        return {
            "name": trial.variant.name,
            "options": trial.variant.options,
            "model": trial.config["model"]["name"],
            "data": name_paths(trial.config["data"]["source"]),
            "split": trial.config["data"]["split"],
            "parameters": parameters,
            "finished": sum(map(bool, found)),
            "figures": {name: spread([figures.get(name) for figures in found]) for name in names},
            "difference": None,
            "runs": runs,
        }


def _describe_change(before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> str | None:
    if before is None:
        return "with unknown options"
    old, new = (
        {f"{s}.{k}": v for s in config.SECTIONS for k, v in facts["config"].get(s, {}).items()}
        for facts in (before, now)
    )
    # Options have been added since format 1, whose runs keep their behaviour without them.
    keys = old if before["config"]["format_version"] == 1 else old | new
    if changed := [k for k in keys if old.get(k) != new.get(k) and k not in _FREE]:
        return f"with {changed[0]}={old.get(changed[0])}, not {new.get(changed[0])}"
    if not is_same_data(before["split"], now["split"]):
        return "with other data, other labels or another split"
    if edited := [k for k, code in before.get("code", {}).items() if now["code"].get(k) != code]:
        return f"before the code of the {edited[0]} changed"
    return None


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / REQUEST
    try:
        record = dict(json.loads(path.read_text("utf-8")))
        Request(**record["request"])
    except (OSError, ValueError, TypeError, KeyError) as error:
        advice = "Copy it again, or start afresh with --out and --force."
        raise InputError(f"{path}: is damaged ({error}). {advice}") from error
    config.require_format(record.get("format_version"), path)
    return record


def _read_diagnostics(run: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / DIAGNOSTICS).read_text("utf-8")))
    return None


def _list_runs(folder: Path, variants: Collection[str]) -> list[Path]:
    return [run for run in folder.glob("*/seed-*/") if run.parent.name in variants]


def _set_runs_aside(runs: list[Path]) -> None:
    for run in runs:
        with files.claim_run(run, force=True):
            pass  # Every refusal comes before any run is moved.
    for run in runs:
        with files.claim_run(run, force=True):
            (run / DIAGNOSTICS).unlink(missing_ok=True)
            (run / ERROR).unlink(missing_ok=True)
            files.make_room(run)
