"""Progress on stderr: bars with the time left on a terminal, and a few plain lines in a log."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rich import progress as bars

from capsule_zoo_cli.console import console, tell

Result = TypeVar("Result")
_SECONDS_PER_LINE = 30


def call_with_progress(function: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    """Call a function of the library, and show how it advances."""
    if not sys.stderr.isatty():
        return function(**arguments, progress=_Lines())
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    with bars.Progress(*columns, console=console(stderr=True), transient=True) as display:

        def show(stage: str, done: int, total: int | None, note: str = "") -> None:
            if [task.description for task in display.tasks] != [stage]:
                for finished in display.task_ids:
                    display.remove_task(finished)
                display.add_task(stage, total=total, completed=done, note="")
            text = f"left  {note}" if total else note
            display.update(display.task_ids[0], completed=done, total=total, note=text)

        return function(**arguments, progress=show)


class _Lines:
    def __init__(self) -> None:
        self.stage, self.first = "", 0
        self.began = self.spoke = time.monotonic()

    def __call__(self, stage: str, done: int, total: int | None, note: str = "") -> None:
        now = time.monotonic()
        if stage != self.stage or done < self.first:
            self.stage, self.first, self.began = stage, done, now
        if total and done > self.first and now - self.spoke >= _SECONDS_PER_LINE:
            left = round((now - self.began) * (total - done) / (done - self.first))
            tell(f"{stage} {done / total:.0%}, {left // 60}:{left % 60:02} left. {note}".rstrip())
            self.spoke = now
