"""What is drawn from a finished run: the pictures of ``explain``, and the reports' ``pages``."""

from functools import partial
from typing import TYPE_CHECKING, Any

from capsule_zoo._base.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _plot(name: str, run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Return a figure of a saved run. The options are those of ``explain``."""
    # Every run imports this package for its page, which needs none of matplotlib's figures.
    from capsule_zoo.reports.explain import FIGURES, open_subject

    return FIGURES[name](open_subject(run, data, **options))


plot_reconstructions = partial(_plot, "reconstructions")
plot_perturbations = partial(_plot, "perturbations")
plot_couplings = partial(_plot, "couplings")
plot_votes = partial(_plot, "votes")
plot_band_importance = partial(_plot, "band-importance")
