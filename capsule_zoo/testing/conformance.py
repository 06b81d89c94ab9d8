"""Running the checks of one component."""

import importlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.registry import require_kind
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.testing.results import CheckResult, Checks, ConformanceError, Finding


def check_component(
    kind: str, component: Spec, *, data: StrPath | None = None, skip: Iterable[str] = ()
) -> list[CheckResult]:
    """Check that a component keeps the contract of its kind, and return each check's outcome.

    Args:
        kind: "routing", "squash", "frontend", "decoder", "loss", "model", "dataset", "reader" or
            "refiner".
        component: A name, a mapping with ``name`` and options, or a class.
        data: For a reader, a file in its format. For a data set, the folder of its files.
        skip: Checks whose rule the component breaks on purpose.

    Raises:
        ConformanceError: If a check fails. Its message says what is wrong.
    """
    import torch

    kind = require_kind(kind)
    chosen = resolve(kind, component)
    if data is not None and kind not in ("reader", "dataset"):
        raise InputError(f"Only a reader or a dataset is checked on data. Leave out {data}.")
    arguments = () if data is None else (user_path(data),)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    suite = importlib.import_module(f"{__package__}.checks.{kind}")
    results: list[CheckResult] = []
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        checks: Checks = suite.checks(chosen, *arguments)
        if name := min(skipped - set(checks), default=None):
            raise InputError(f"A {kind} has no check '{name}' to skip. {choices(name, checks)}")
        for seed, (name, check) in enumerate(checks.items()):
            torch.default_generator.manual_seed(seed)
            if name in skipped:
                results.append(CheckResult(name, "skipped", "As asked."))
            elif results and results[0].status == "failed":
                results.append(CheckResult(name, "skipped", f"'{results[0].name}' failed."))
            else:
                results.append(_run(name, check, chosen.cls, first=not results))
    if failures := [result for result in results if result.status == "failed"]:
        listed = "".join(f"\n  {failure.name}: {failure.detail}" for failure in failures)
        summary = f"The {kind} '{chosen.name}' fails {len(failures)} of {len(results)} checks:"
        raise ConformanceError(summary + listed, results)
    return results


def _run(name: str, check: Callable[[], None], cls: type[Any], *, first: bool) -> CheckResult:
    try:
        check()
    except Finding as finding:
        cause = f" {_describe(finding.__cause__, cls)}" if finding.__cause__ else ""
        return CheckResult(name, finding.status, f"{finding}{cause}")
    except Exception as error:
        if first and isinstance(error, InputError):
            raise  # Its options or its files are at fault, so nothing can be said of it.
        return CheckResult(name, "failed", _describe(error, cls))
    return CheckResult(name, "passed")


def _describe(error: BaseException, cls: type[Any]) -> str:
    """Name the error and the last line of the component's own file that led to it."""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    file = getattr(inspect.getmodule(cls), "__file__", None)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    wants_gpu = re.search("cuda|nvidia", text, re.IGNORECASE)
    advice = " Do not call .cuda(): make new tensors on the input's device." if wants_gpu else ""
    return f"It raised {type(error).__name__}{place}: {text}.{advice}"
