"""The run folder: its name, which of its files are the run's, and how a run is replaced."""

import csv
import io
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import (
    WRITER,
    Claim,
    Output,
    StrPath,
    StrPaths,
    begins_with,
    claim_outputs,
    is_read_only,
    list_paths,
    write_text,
)

CONFIG = "config.yaml"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
HISTORY = "history.csv"
SPLIT = "split.npz"
LABELS = "labels.npz"
MAP = "map.png"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
EXPLAIN = "explain"
PREVIOUS = "replaced-run"
DEFAULT_PARENT = Path("runs")
EVENTS_SUFFIX = f".{WRITER}"
# In the order in which they leave a folder: the metrics mark it finished, and the config a run.
_FILES = (METRICS, REPORT, MAP, HISTORY, LABELS, SPLIT, CHECKPOINT, MODEL, CONFIG)
_FORMAT_1_PICTURES = ("reconstructions", "perturbations", "couplings", "votes", "band-importance")
_METRICS_KEYS = {"model", "samples", "test", "parameters", "backend", "device", "train_seconds"}

is_model_file = begins_with(rb'.{8}\{"__metadata__":\{"capsule_zoo":')
_PAGE = rb'<!doctype html>\n.{0,400}<link rel="icon" href="data:,">\n<title>'
is_comparison_page = begins_with(_PAGE + b"Comparing ")
_is_run_page = begins_with(_PAGE + b"(?!Comparing )")
_SIGNATURES = {
    CONFIG: begins_with(rb"format_version: \d+\r?\n"),
    MODEL: is_model_file,
    CHECKPOINT: is_model_file,
    METRICS: begins_with(rb'\{\n  "format_version": \d+,\n  "model":'),
    HISTORY: begins_with(rb"epoch,loss,train_accuracy,(validation_accuracy,)?learning_rate,sec"),
}


def is_finished(folder: Path) -> bool:
    """A run removes its checkpoint once all its other files are written."""
    return (folder / METRICS).is_file() and not (folder / CHECKPOINT).exists()


def is_trained(folder: Path) -> bool:
    """Whether the folder holds a final model, though other files may be missing."""
    return (folder / MODEL).exists() and not (folder / CHECKPOINT).exists()


def has_weights(folder: Path) -> bool:
    """Whether the folder holds a model or a checkpoint."""
    return any(Output(folder / name, is_model_file).is_ours() for name in (MODEL, CHECKPOINT))


def read_metrics(folder: Path) -> dict[str, Any] | None:
    """Return a finished run's metrics; None if it is unfinished, or if they are damaged."""
    with suppress(OSError, ValueError, AttributeError):
        metrics: dict[str, Any] = json.loads((folder / METRICS).read_text("utf-8"))
        if is_finished(folder) and metrics.keys() >= _METRICS_KEYS:
            return metrics
    return None


def new_folder(model: str, source: StrPaths) -> Path:
    """Create and return the first free ``runs/<model>-<data>-<n>``."""
    label = re.sub(r"[^\w.-]+", "-", f"{model}-{Path(list_paths(source)[0]).stem or 'data'}")
    for number in itertools.count(1):
        folder = DEFAULT_PARENT / f"{label}-{number}"
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def claim_run(
    folder: Path, *, force: bool, inputs: Iterable[StrPath] = ()
) -> AbstractContextManager[Claim]:
    """Hold the folder's run files under the rule for all outputs."""
    refusal = describe_run(folder)
    if not force and has_weights(folder / PREVIOUS):
        raise InputError(f"{folder / PREVIOUS}: holds a run. Choose another --out, or add --force.")
    outputs = [Output(folder / name, _is_run_file) for name in _FILES]
    return claim_outputs(outputs, force=force, inputs=inputs, refusal=refusal)


def describe_run(folder: Path) -> str | None:
    """Return the refusal to write over the run that ``folder`` holds, if it holds one."""
    if not has_weights(folder):
        return None
    if not (folder / CHECKPOINT).exists():
        return f"{folder}: holds a finished run. Choose another --out, or add --force."
    return (
        f"{folder}: holds an unfinished run. Continue it with --resume {folder}, choose another "
        "--out, or add --force."
    )


def make_room(folder: Path) -> None:
    """Move the folder's run into ``PREVIOUS``, where it waits until ``discard_previous``.

    A run that waits there already gives way only to one that has finished well. This may be
    stopped at any point and called again.
    """
    previous = folder / PREVIOUS
    if is_finished(folder) and "collapsed" not in (read_metrics(folder) or {}):
        discard_previous(folder)
    names = _list_own_files(folder)
    if any((previous / name).exists() for name in set(names) & set(_list_own_files(previous))):
        _remove_run(folder)
        return
    for name in names:
        if (previous / name).exists():
            raise InputError(f"{previous / name}: is in the way of the replaced run. Move it.")
    for name in names:
        (previous / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(previous / name)
    _remove_empty_folders(folder)


def discard_previous(folder: Path) -> None:
    """Remove the run that this folder's has replaced."""
    if not (folder / PREVIOUS).is_symlink():
        _remove_run(folder / PREVIOUS)
        _remove_empty_folders(folder)


def is_figure(path: Path) -> bool:
    """Whether a PNG is one of a run's pictures. Those of format 1 name only Matplotlib."""
    maker = rb"\x89PNG.{0,200}Software\0"
    if begins_with(maker + WRITER.encode())(path):
        return True
    run = path.parent.parent if path.parent.name == EXPLAIN else path.parent
    is_old_run = has_weights(run) and begins_with(b"format_version: 1\n")(run / CONFIG)
    return is_old_run and begins_with(maker + b"Matplotlib")(path)


def write_history(folder: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a row for each epoch that has ended."""
    if history:
        text = io.StringIO()
        columns = dict.fromkeys(key for row in history for key in row)
        writer = csv.DictWriter(text, list(columns), "nan", lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_text(folder / HISTORY, text.getvalue())


def read_history(folder: Path) -> list[dict[str, float]]:
    """Return the epochs that history.csv records, or none if it is damaged."""
    with suppress(OSError, ValueError, TypeError, csv.Error):
        if _SIGNATURES[HISTORY](folder / HISTORY):
            rows = csv.DictReader((folder / HISTORY).read_text("utf-8").splitlines())
            return [{key: float(value) for key, value in row.items()} for row in rows]
    return []


def _is_run_file(path: Path) -> bool:
    """Tell by its content, or, since it may be damaged, by the run that surrounds it."""
    folder = path.parent
    if path.name == REPORT:
        return _is_run_page(path)
    if path.name == MAP:
        return is_figure(path)
    signed = {name for name, test in _SIGNATURES.items() if Output(folder / name, test).is_ours()}
    # A config and a model are what people copy, so they alone do not make a run's folder.
    is_run = len(signed - {CONFIG}) >= 2
    if path.name in _SIGNATURES:
        return is_run or path.name in signed
    if not (folder / SPLIT).exists():
        return False
    if is_run:
        return True
    with zipfile.ZipFile(folder / SPLIT) as archive:
        names = dict.fromkeys(re.sub(r"-\d+", "", name) for name in archive.namelist())
    return bool(signed) and list(names) == ["train.npy", "validation.npy", "test.npy"]


def _is_explain_picture(path: Path) -> bool:
    """A picture holds the name that it was given. One that was renamed is the user's to keep."""
    has_own_name = begins_with(rb".*Title\0" + re.escape(os.fsencode(path.name)))
    return is_figure(path) and (has_own_name(path) or path.stem in _FORMAT_1_PICTURES)


def _list_own_files(folder: Path) -> list[Path]:
    outputs = [Output(path, _is_explain_picture) for path in folder.glob(f"{EXPLAIN}/*.png")]
    logs = sorted(folder.glob(f"{TENSORBOARD}/events.out.tfevents.*{EVENTS_SUFFIX}"))
    outputs += [Output(path, Path.is_file) for path in logs]
    outputs += [Output(folder / name, _is_run_file) for name in _FILES]
    own = [output.path for output in outputs if output.is_ours()]
    return [path.relative_to(folder) for path in own if not is_read_only(path)]


def _remove_run(folder: Path) -> None:
    for name in _list_own_files(folder):
        (folder / name).unlink()
    _remove_empty_folders(folder)


def _remove_empty_folders(folder: Path) -> None:
    for name in (EXPLAIN, TENSORBOARD, PREVIOUS):
        with suppress(OSError):
            (folder / name).rmdir()
