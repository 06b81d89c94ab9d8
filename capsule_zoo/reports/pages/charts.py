"""Where the marks of a page's charts go, in percent of the plot, so that a chart fits any width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

BLUE, ORANGE = "#286ebe", "#d9690c"
_MOST_DOTS = 20


class Line(NamedTuple):
    """A named line, which NaN breaks."""

    name: str
    colour: str
    x: ArrayLike
    y: ArrayLike


@dataclass(frozen=True)
class Axis:
    """A linear scale between round numbers."""

    values: NDArray[Any]

    @classmethod
    def around(cls, values: ArrayLike, *, whole: bool = False) -> "Axis":
        """Return a scale that holds all the finite values; with ``whole``, ticked at integers."""
        from matplotlib.ticker import MaxNLocator

        given = np.asarray(values, float)
        finite = given[np.isfinite(given)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        if high - low <= 1e-6 * abs(high):
            low -= 1 if whole else abs(low) / 20 or 1
        locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole)
        return cls(np.asarray(locator.tick_values(low, high)))

    def place(self, values: ArrayLike) -> NDArray[Any]:
        """Return how far along the scale each value lies."""
        low, high = self.values[0], self.values[-1]
        return np.round(100 * (np.asarray(values, float) - low) / (high - low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The place and the text of each tick."""
        texts = (f"{value + 0:.10g}" for value in self.values)
        return list(zip(self.place(self.values).tolist(), texts, strict=True))


def line_chart(
    title: str, x_label: str, lines: Sequence[Line], *, x_names: Sequence[str] = ()
) -> dict[str, Any]:
    """Lay out lines on shared axes. ``x_names`` are what x = 0, 1, 2... stand for."""
    every_x = np.concatenate([np.asarray(line.x, float) for line in lines])
    if x_names:
        across = Axis(np.array([-0.5, len(x_names) - 0.5]))
        x_ticks = [(float(across.place(index)), name) for index, name in enumerate(x_names)]
    else:
        across = Axis.around(every_x, whole=not (np.nan_to_num(every_x) % 1).any())
        x_ticks = across.ticks
    up = Axis.around(np.concatenate([np.asarray(line.y, float) for line in lines]))
    drawn = []
    for line in lines:
        points = np.column_stack([across.place(line.x), 100 - up.place(line.y)])
        known = np.isfinite(points).all(axis=1)
        continues = np.append(False, known[:-1])
        path = "".join(
            f"L{x:g} {y:g}" if joined else f"M{x:g} {y:g}h0"
            for (x, y), joined in zip(points[known], continues[known], strict=True)
        )
        dots = points[known].round(2).tolist() if len(points) <= _MOST_DOTS else []
        drawn.append({"name": line.name, "colour": line.colour, "path": path, "dots": dots})
    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": x_ticks,
        "y_ticks": up.ticks,
        "lines": drawn,
    }
