"""Figures that touch no pyplot state and never read a name as mathematics; a map is one."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from numpy.typing import NDArray

from capsule_zoo._base.files import WRITER, atomic_path
from capsule_zoo._base.text import one_line
from capsule_zoo.maps.colours import WHITE, hex_colour, paint, palette
from capsule_zoo.maps.fonts import list_families, spell_drawably
from capsule_zoo.scenes.scene import Colour

_DPI = 130
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "image.interpolation": "nearest",
    "legend.frameon": False,
}
_MAP_INCHES, _MAP_PIXELS = 6.5, 1700
_LEGEND_ROWS, _LEGEND_COLUMNS = 26, 4


@contextmanager
def new_figure(width: float, height: float, layout: Any = None) -> Iterator[Figure]:
    """Yield a figure to draw in, which keeps its look wherever it is later rendered.

    A tick's label is set anew at each drawing, so it must have been through ``spell_drawably``.
    """
    with rc_context(_STYLE):
        yield (figure := Figure((width, height), _DPI, layout=layout))
    texts = figure.findobj(Text)
    families = list_families("".join(text.get_text() for text in texts))
    for text in texts:
        spelt = spell_drawably(text.get_text())
        text.set(text=spelt, fontfamily=families, parse_math=False, usetex=False)


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    """Write a PNG that names its maker and itself."""
    metadata = {"Software": WRITER, "Title": path.name}
    with atomic_path(path) as temporary:
        figure.savefig(temporary, facecolor="white", metadata=metadata, **options)


def save_map_figure(
    path: Path,
    ids: NDArray[Any],
    class_names: Mapping[int, str],
    *,
    title: str,
    colours: Mapping[int, Colour] = {},
) -> None:
    """Draw (rows, cols) class ids, 0 for no data, with a legend of the named and the present."""
    (rows, cols), longest = ids.shape, max(ids.shape)
    colours = palette(
        {*np.unique(ids).tolist(), *class_names, *colours} - {0}, class_names, colours
    )
    step = math.ceil(longest / _MAP_PIXELS)
    with new_figure(*(max(1, _MAP_INCHES * side / longest) for side in (cols, rows))) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlabel="column", ylabel="row")
        extent = -0.5, cols - 0.5, rows - 0.5, -0.5
        axes.imshow(paint(ids[::step, ::step], colours), extent=extent)
        axes.set_title(one_line(title, 160), loc="left", fontsize=11)
        axes.locator_params(integer=True)
        _add_legend(axes, class_names, colours, has_gaps=not ids.all())
    save_figure(figure, path, bbox_inches="tight")


def save_overview(
    path: Path,
    maps: Mapping[str, NDArray[Any]],
    class_names: Mapping[int, str],
    *,
    title: str,
    colours: Mapping[int, Colour],
) -> None:
    """Draw the small maps of several scenes side by side, each under its name."""
    aspect = float(np.clip(np.median([len(ids) / ids.shape[1] for ids in maps.values()]), 0.2, 5))
    columns = min(len(maps), math.ceil(math.sqrt(len(maps) * aspect)))
    rows, inches = math.ceil(len(maps) / columns), max(1.5, _MAP_INCHES / columns)
    with new_figure(
        columns * inches, rows * (inches * aspect + 0.3) + 0.3, "constrained"
    ) as figure:
        figure.suptitle(one_line(title, 160), fontsize=11)
        for number, (name, ids) in enumerate(maps.items(), 1):
            axes = figure.add_subplot(rows, columns, number, xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="0.8")
            axes.imshow(paint(ids, colours))
            axes.set_title(textwrap.fill(one_line(name, 90), int(12 * inches)))
        _add_legend(figure, class_names, colours, has_gaps=not all(map(np.all, maps.values())))
    save_figure(figure, path, bbox_inches="tight")


def _add_legend(
    beside: Any, class_names: Mapping[int, str], colours: Mapping[int, Colour], *, has_gaps: bool
) -> None:
    names = {i: spell_drawably(one_line(class_names.get(i, ""))) for i in colours}
    legend = {one_line(f"{i}  {names[i]}", 44): rgb for i, rgb in colours.items()}
    if has_gaps:
        legend["no data"] = WHITE
    shown = list(legend)[: _LEGEND_ROWS * _LEGEND_COLUMNS]
    beside.legend(
        [Patch(facecolor=hex_colour(legend[name]), edgecolor="0.4", lw=0.5) for name in shown],
        shown,
        title=f"the first {len(shown)} of {len(legend)}" if len(shown) < len(legend) else None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(shown) / _LEGEND_ROWS),
    )
