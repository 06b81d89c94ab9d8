"""Figures that touch no pyplot state and never read a name as mathematics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import NDArray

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
_NARROWEST_INCHES = 6.5


@contextmanager
def new_figure(title: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure to draw in, which keeps its look wherever it is later rendered."""
    with rc_context(_STYLE):
        figure = Figure((max(width, _NARROWEST_INCHES), height), DPI, layout="constrained")
        figure.suptitle(title, fontsize=11)
        yield figure
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)


def show(axes: Axes, picture: NDArray[Any], **options: Any) -> Any:
    """Draw a picture without ticks."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.8")
    return axes.imshow(picture, **options)
