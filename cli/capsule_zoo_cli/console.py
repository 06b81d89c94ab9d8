"""Printing: results to stdout, everything else to stderr, and no text ever read as markup."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints text as it is, unwrapped when it is not a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def printable(text: object) -> str:
    """Spell out control characters, so that a name in a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", str(text))


def say(text: str = "", *, style: str | None = None) -> None:
    """Print a line of the result."""
    console().print(printable(text), style=style, soft_wrap=True)


def tell(text: str, *, style: str | None = None) -> None:
    """Print a notice or an error."""
    console(stderr=True).print(printable(text), style=style, soft_wrap=True)


def print_json(document: object) -> None:
    """Print the result as strict JSON."""
    sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """Print a table. The first ``text_columns`` align left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(cell) for cell in row))
    console().print(table, "")


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape as ``145 x 145 x 200``."""
    return " x ".join(map(str, shape))
