"""What is drawn from a finished run: the ``figures`` of ``explain``, and the HTML ``pages``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from capsule_zoo._base.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _make_plot_function(name: str) -> Callable[..., "Figure"]:
    def plot(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
        """Return this figure of a saved run. The options are those of ``explain``."""
        # Every run imports this package for its page, which needs none of matplotlib's figures.
        from capsule_zoo.reports.figures import FIGURES, open_subject

        return FIGURES[name](open_subject(run, data, **options))

    return plot


plot_reconstructions = _make_plot_function("reconstructions")
plot_perturbations = _make_plot_function("perturbations")
plot_couplings = _make_plot_function("couplings")
plot_votes = _make_plot_function("votes")
plot_band_importance = _make_plot_function("band-importance")
