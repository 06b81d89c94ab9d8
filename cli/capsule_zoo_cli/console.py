"""Printing: results to stdout, everything else to stderr, and no text ever read as markup."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

Result = TypeVar("Result")

wants_json = ContextVar("wants_json", default=False)
"""A command gives its result both as text and as a document, and this says which is printed."""

_SECONDS_PER_LINE = 30
_AS_IT_IS: Any = {"markup": False, "highlight": False, "emoji": False}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _console(*, stderr: bool = False) -> Console:
    stream, is_quiet = (sys.stderr, False) if stderr else (sys.stdout, wants_json.get())
    width = None if stream.isatty() else 200
    return Console(file=stream, quiet=is_quiet, width=width, **_AS_IT_IS)


def _make_printable(text: object) -> str:
    """Spell out control characters, so that a name in a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", str(text))


def say(text: str = "", *, style: str | None = None) -> None:
    """Print a line of the result."""
    _console().print(_make_printable(text), style=style, soft_wrap=True)


def tell(text: str, *, style: str | None = None) -> None:
    """Print a notice or an error."""
    _console(stderr=True).print(_make_printable(text), style=style, soft_wrap=True)


def offer_json(document: object) -> None:
    """Print the result as strict JSON, if that is wanted."""
    if wants_json.get():
        sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """Print a table. The first ``text_columns`` align left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_make_printable(cell) for cell in row))
    _console().print(table, "")


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape as ``145 x 145 x 200``."""
    return " x ".join(map(str, shape))


def call_with_progress(function: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    """Call a function of the library, under a bar on a terminal or with a few lines in a log."""
    is_log, spoke = not sys.stderr.isatty(), time.monotonic()
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=_console(stderr=True),
        speed_estimate_period=600,
        transient=True,
    )

    def show(stage: str, done: int, total: int | None, note: str = "") -> None:
        nonlocal spoke
        text = f"left  {note}" if total else note
        if [task.description for task in display.tasks] != [stage]:
            for finished in display.task_ids:
                display.remove_task(finished)
            display.add_task(stage, total=total, completed=done, note=text)
        (task,) = display.tasks
        display.update(task.id, completed=done, total=total, note=text)
        if is_log and time.monotonic() - spoke >= _SECONDS_PER_LINE and task.time_remaining:
            minutes, seconds = divmod(round(task.time_remaining), 60)
            tell(f"{stage} {task.percentage:.0f}%, {minutes}:{seconds:02} left. {note}".rstrip())
            spoke = time.monotonic()

    with nullcontext() if is_log else display:
        return function(**arguments, progress=show)
