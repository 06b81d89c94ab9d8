"""A class map as a picture with a legend."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.files import WRITER, StrPath, atomic_path
from capsule_zoo.maps.colours import palette

_DPI = 130
_MAP_INCHES = 6.5
_LEGEND_ROWS = 26
_LEGEND_ENTRIES = 4 * _LEGEND_ROWS


def save_map_figure(
    path: StrPath, ids: NDArray[Any], class_names: Mapping[int, str], *, title: str
) -> None:
    """Draw (rows, cols) class ids, 0 for no data, with a legend of the named and the present."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    rows, cols = ids.shape
    present = np.unique(ids)
    colours = palette(i for i in {*present.tolist(), *class_names} if i)
    legend = {f"{i}  {class_names.get(i, '')}": colour for i, colour in colours.items()}
    colours[0] = (255, 255, 255)
    if present[0] == 0:
        legend["no data"] = colours[0]
    step = math.ceil(max(rows, cols) / (2 * _MAP_INCHES * _DPI))
    table = np.array([colours[i] for i in present.tolist()], np.uint8)
    picture = table[np.searchsorted(present, ids[::step, ::step])]

    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        width, height = (max(1, _MAP_INCHES * side / max(rows, cols)) for side in (cols, rows))
        figure = Figure((width, height), _DPI)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(picture, interpolation="nearest", extent=(-0.5, cols - 0.5, rows - 0.5, -0.5))
        axes.set_title(legible(title, 160), loc="left", fontsize=11)
        axes.set(xlabel="column", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.tick_params(labelsize=8)
        shown = list(legend.items())[:_LEGEND_ENTRIES]
        axes.legend(
            [Patch(facecolor=f"#{bytes(rgb).hex()}", edgecolor="0.4", lw=0.5) for _, rgb in shown],
            [legible(name, 44) for name, _ in shown],
            title=f"the first {len(shown)} of {len(legend)}" if len(shown) < len(legend) else None,
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            borderaxespad=0,
            ncols=math.ceil(len(shown) / _LEGEND_ROWS),
            frameon=False,
            fontsize=9,
        )
        with atomic_path(path) as temporary:
            figure.savefig(
                temporary, bbox_inches="tight", facecolor="white", metadata={"Software": WRITER}
            )


def legible(text: str, longest: int) -> str:
    """Return text on one line, cut to ``longest`` characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text).rstrip()
    return text if len(text) <= longest else text[: longest - 1] + "…"
