"""One self-contained HTML page: a template in which every value is escaped, pictures and charts.

A chart's marks are placed in percent of the plot, so that it fits any width.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from capsule_zoo._base.files import StrPath, write_text
from capsule_zoo._base.text import percent
from capsule_zoo.maps.colours import BLUE

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"percent": percent, "thousands": "{:,}".format}
_MOST_DOTS = 20


def write_page(path: StrPath, template: str, **values: Any) -> None:
    """Fill ``templates/<template>.html.template`` and write it."""
    page = _TEMPLATES.get_template(f"{template}.html.template")
    write_text(path, page.render(version=version("capsule-zoo"), **values))


def inline_picture(rgb: NDArray[Any], *, lossy: bool = False) -> str:
    """Return (rows, cols, 3) bytes as a ``data:`` address."""
    file, kind = io.BytesIO(), "jpeg" if lossy else "png"
    Image.fromarray(np.ascontiguousarray(rgb, np.uint8)).save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Line(NamedTuple):
    """A named line, which NaN breaks."""

    name: str
    x: ArrayLike
    y: ArrayLike
    colour: str = BLUE


class Axis:
    """A linear scale that holds all the finite values. ``ticks`` has each one's place and text."""

    def __init__(self, values: ArrayLike, *, whole: bool = False) -> None:
        from matplotlib.ticker import MaxNLocator

        finite = np.ma.masked_invalid(np.asarray(values, float)).compressed()
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        if high - low <= 1e-6 * abs(high):
            low -= 1 if whole else abs(low) / 20 or 1
        marks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
        self.low, self.high = marks[0], marks[-1]
        self.ticks = [(float(self.place(mark)), f"{mark + 0:.10g}") for mark in marks]

    def place(self, values: ArrayLike) -> NDArray[Any]:
        """Return how far along the scale each value lies."""
        return np.round(100 * (np.asarray(values, float) - self.low) / (self.high - self.low), 2)


def line_chart(lines: Sequence[Line], x_names: Sequence[str] = ()) -> dict[str, Any]:
    """Lay out lines on shared axes. ``x_names`` are what x = 0, 1, 2... stand for."""
    every_x, every_y = (np.concatenate([getattr(line, xy) for line in lines]) for xy in "xy")
    across, up = Axis(every_x, whole=not (np.nan_to_num(every_x) % 1).any()), Axis(every_y)
    if x_names:
        across.low, across.high = -0.5, len(x_names) - 0.5
        across.ticks = [(float(across.place(index)), name) for index, name in enumerate(x_names)]
    drawn = []
    for line in lines:
        points = np.column_stack([across.place(line.x), 100 - up.place(line.y)])
        known = np.isfinite(points).all(axis=1)
        continues = np.append(False, known[:-1])[known]
        steps = zip(points[known], continues, strict=True)
        path = "".join(
            f"L{x:g} {y:g}" if goes_on else f"M{x:g} {y:g}h0" for (x, y), goes_on in steps
        )
        dots = points[known].round(2).tolist() if len(points) <= _MOST_DOTS else []
        drawn.append({"name": line.name, "colour": line.colour, "path": path, "dots": dots})
    return {"x_ticks": across.ticks, "y_ticks": up.ticks, "lines": drawn}


def strip_chart(
    rows: Mapping[str, tuple[Sequence[Any], Sequence[Any]]], rules: Sequence[float] = ()
) -> dict[str, Any]:
    """Lay out each row's dots and the ends of its interval, fractions or None, as percentages."""
    every = [*rules, *(value for dots, ends in rows.values() for value in (*dots, *ends))]
    axis = Axis(100 * np.array(every, float))

    def place(fractions: Sequence[float | None]) -> list[float]:
        return [float(axis.place(100 * value)) for value in fractions if value is not None]

    placed = [(name, place(dots), place(ends)) for name, (dots, ends) in rows.items()]
    return {"ticks": axis.ticks, "rules": place(rules), "rows": placed}
