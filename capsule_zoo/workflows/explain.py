"""``explain``: the pictures of a saved run, as files."""

from collections.abc import Sequence
from typing import Any

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.files import Output, StrPath, claim_outputs, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.maps.figure import save_figure
from capsule_zoo.reports.explain import FIGURES, open_subject
from capsule_zoo.reports.explain.subjects import NotApplicableError, Sample
from capsule_zoo.runs.folder import EXPLAIN, is_figure
from capsule_zoo.runs.saved import model_file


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
        if name not in FIGURES:
            raise InputError(f"--only {name}: no such picture. {choices(name, FIGURES)}")
    folder = model_file(run).parent / EXPLAIN if out is None else user_path(out)
    wanted = {name: folder / f"{name}.png" for name in FIGURES if name in only or not only}
    written, skipped = {}, {}
    with claim_outputs([Output(path, is_figure) for path in wanted.values()], force=force):
        progress("Preparing", 0, None)
        subject = open_subject(run, data, samples=samples, **flags)
        for done, (name, path) in enumerate(wanted.items()):
            progress("Drawing", done, len(wanted), name)
            try:
                save_figure(FIGURES[name](subject), path)
                written[name] = str(path)
            except NotApplicableError as reason:
                skipped[name] = str(reason)
    if only and not written:
        raise InputError(f"{run}: " + " ".join(f"No {k}: {why}" for k, why in skipped.items()))
    return {"written": written, "skipped": skipped}
