"""Running the checks of one component."""

import inspect
import pkgutil
import re
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.registry import require_kind
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.testing.checks.suite import Finding, Status, Suite


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. ``detail`` says what is wrong, or why it was skipped."""

    name: str
    status: Status
    detail: str = ""


class ConformanceError(AssertionError):
    """A component breaks its contract. ``results`` holds every check, passed ones included."""

    def __init__(self, message: str, results: Sequence[CheckResult] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


def check_component(
    kind: str, component: Spec, *, data: StrPath | None = None, skip: Iterable[str] = ()
) -> list[CheckResult]:
    """Return the outcome of each check of a component, or raise ``ConformanceError`` if one fails.

    Args:
        kind: A kind of component, such as "routing".
        component: A name, a mapping with ``name`` and options, or a class.
        data: For a reader, a file in its format. For a data set, the folder of its files.
        skip: Checks whose rule the component breaks on purpose.
    """
    kind = require_kind(kind)
    chosen = resolve(kind, component)
    if data is not None and kind not in ("reader", "dataset"):
        raise InputError(f"Only a reader or a dataset is checked on data. Leave out {data}.")
    sample = user_path(data) if data else None
    skipped = {skip} if isinstance(skip, str) else set(skip)
    results: list[CheckResult] = []
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch, torch.random.fork_rng(devices=[]), torch.no_grad():
        checks = find_suite(kind)(chosen, sample, Path(scratch.name)).list_checks()
        if name := min(skipped - set(checks), default=None):
            raise InputError(f"A {kind} has no check '{name}' to skip. {choices(name, checks)}")
        for seed, (name, check) in enumerate(checks.items()):
            torch.default_generator.manual_seed(seed)
            if name in skipped or (results and results[0].status == "failed"):
                reason = "As asked." if name in skipped else f"'{results[0].name}' failed."
                results.append(CheckResult(name, "skipped", reason))
                continue
            try:
                check()
                results.append(CheckResult(name, "passed"))
            except Exception as error:
                if isinstance(error, InputError) and not results:
                    raise  # Its options or its files are at fault, so nothing can be said of it.
                status = error.status if isinstance(error, Finding) else "failed"
                results.append(CheckResult(name, status, _describe_error(error, chosen.cls)))
    if failures := [result for result in results if result.status == "failed"]:
        listed = "".join(f"\n  {failure.name}: {failure.detail}" for failure in failures)
        summary = f"The {kind} '{chosen.name}' fails {len(failures)} of {len(results)} checks:"
        raise ConformanceError(summary + listed, results)
    return results


def find_suite(kind: str) -> type[Suite]:
    """Import the checks of one kind of component."""
    module = "parts" if kind in ("squash", "frontend", "decoder", "loss") else kind
    return pkgutil.resolve_name(f"{__package__}.checks.{module}:{kind.capitalize()}Checks")


def _describe_error(error: BaseException, cls: type) -> str:
    """Give the findings, then the error behind them with its line in the component's own file."""
    if isinstance(error, Finding):
        return f"{error} {_describe_error(error.__cause__, cls)}" if error.__cause__ else str(error)
    text = str(error).strip().partition("\n")[0].rstrip(".")
    file = getattr(inspect.getmodule(cls), "__file__", None)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    wants_gpu = re.search("cuda|nvidia", text, re.IGNORECASE)
    advice = " Do not call .cuda(): make new tensors on the input's device." if wants_gpu else ""
    return f"It raised {type(error).__name__}{place}: {text}.{advice}"
