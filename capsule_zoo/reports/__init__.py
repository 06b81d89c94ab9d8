"""What is drawn from a finished run: the ``figures`` of ``explain``, and the HTML ``pages``.

Each ``plot_*`` function returns a matplotlib figure, and takes the options of ``explain``.
"""

from typing import TYPE_CHECKING, Any

from capsule_zoo._base.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_reconstructions(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Draw inputs beside what the decoder rebuilds."""
    return _plot("reconstructions", run, data, options)


def plot_perturbations(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Draw what each dimension of the winning pose changes."""
    return _plot("perturbations", run, data, options)


def plot_couplings(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Draw the couplings to the classes, pass by pass."""
    return _plot("couplings", run, data, options)


def plot_votes(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Draw which parts of each input speak for the winner."""
    return _plot("votes", run, data, options)


def plot_band_importance(run: StrPath, data: StrPath | None = None, **options: Any) -> "Figure":
    """Draw which wavelengths a scene's model needs."""
    return _plot("band-importance", run, data, options)


def _plot(name: str, run: StrPath, data: StrPath | None, options: dict[str, Any]) -> "Figure":
    # Every run imports this package for its page, which needs none of matplotlib's figures.
    from capsule_zoo.reports.figures import FIGURES, open_subject

    return FIGURES[name](open_subject(run, data, **options))
