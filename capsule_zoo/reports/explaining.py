"""``explain``: the pictures of a saved run, as files or one by one as figures."""

import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.files import WRITER, Output, StrPath, atomic_path, claim_outputs, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.reports.couplings import draw_couplings
from capsule_zoo.reports.decoding import draw_perturbations, draw_reconstructions
from capsule_zoo.reports.importance import draw_band_importance
from capsule_zoo.reports.subject import NotApplicableError, Sample, open_subject
from capsule_zoo.reports.votes import draw_votes
from capsule_zoo.runs.folder import EXPLAIN, is_figure
from capsule_zoo.runs.saved import model_file

_PICTURES = {
    "reconstructions": draw_reconstructions,
    "perturbations": draw_perturbations,
    "couplings": draw_couplings,
    "votes": draw_votes,
    "band-importance": draw_band_importance,
}


def explain(
    run: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath | None = None,
    only: Sequence[str] = (),
    samples: Sequence[Sample] = (),
    force: bool = False,
    progress: Progress = silent,
    **flags: Any,
) -> dict[str, dict[str, str]]:
    """Write the pictures that apply. Return their paths as ``written``, and reasons as ``skipped``.

    Args:
        data: Other data than the run's own.
        out: The folder for the pictures; by default ``explain`` in the run's.
        only: The pictures to draw, by their files' names without ``.png``.
        samples: Test images by index, or pixels as ``(row, col)``; by default one of each class.
            The perturbations and the couplings show the first.
        force: Replace the pictures that an earlier ``explain`` wrote.
        flags: The options that say how data is read, such as ``data_dir``.
    """
    only = [only] if isinstance(only, str) else only
    for name in only:
        if name not in _PICTURES:
            raise InputError(f"--only {name}: no such picture. {choices(name, _PICTURES)}")
    folder = model_file(run).parent / EXPLAIN if out is None else user_path(out)
    wanted = {name: folder / f"{name}.png" for name in _PICTURES if name in only or not only}
    written, skipped = {}, {}
    with claim_outputs([Output(path, is_figure) for path in wanted.values()], force=force):
        progress("Preparing", 0, None)
        subject = open_subject(run, data, samples=samples, **flags)
        for done, (name, path) in enumerate(wanted.items()):
            progress("Drawing", done, len(wanted), name)
            try:
                figure = _PICTURES[name](subject)
            except NotApplicableError as reason:
                skipped[name] = str(reason)
                continue
            written[name] = str(path)
            with atomic_path(path) as temporary, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
                figure.savefig(temporary, metadata={"Software": WRITER})
    if only and not written:
        raise InputError(f"{run}: " + " ".join(f"No {k}: {why}" for k, why in skipped.items()))
    return {"written": written, "skipped": skipped}


def plot_reconstructions(run: StrPath, data: StrPath | None = None, **options: Any) -> Figure:
    """Draw inputs beside what the decoder rebuilds. Options are those of ``explain``."""
    return draw_reconstructions(open_subject(run, data, **options))


def plot_perturbations(run: StrPath, data: StrPath | None = None, **options: Any) -> Figure:
    """Draw what each dimension of the winning pose changes. Options are those of ``explain``."""
    return draw_perturbations(open_subject(run, data, **options))


def plot_couplings(run: StrPath, data: StrPath | None = None, **options: Any) -> Figure:
    """Draw the couplings to the classes, pass by pass. Options are those of ``explain``."""
    return draw_couplings(open_subject(run, data, **options))


def plot_votes(run: StrPath, data: StrPath | None = None, **options: Any) -> Figure:
    """Draw which parts of each input speak for the winner. Options are those of ``explain``."""
    return draw_votes(open_subject(run, data, **options))


def plot_band_importance(run: StrPath, data: StrPath | None = None, **options: Any) -> Figure:
    """Draw which wavelengths a scene's model needs. Options are those of ``explain``."""
    return draw_band_importance(open_subject(run, data, **options))
