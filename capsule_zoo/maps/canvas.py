"""Figures that touch no pyplot state and never read a name as mathematics."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

from capsule_zoo._base.files import WRITER, atomic_path

DPI = 130
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "image.interpolation": "nearest",
    "legend.frameon": False,
}


@contextmanager
def new_figure(width: float, height: float, layout: Any = None) -> Iterator[Figure]:
    """Yield a figure to draw in, which keeps its look wherever it is later rendered."""
    with rc_context(_STYLE):
        yield (figure := Figure((width, height), DPI, layout=layout))
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    """Write a PNG that names its maker and itself. A letter that the font lacks becomes a box."""
    metadata = {"Software": WRITER, "Title": path.name}
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(temporary, facecolor="white", metadata=metadata, **options)
