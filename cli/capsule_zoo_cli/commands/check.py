"""``capsule-zoo check``."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo._base.errors import InputError
from capsule_zoo.registry import KINDS, require_kind
from capsule_zoo_cli.console import JsonFlag, print_json, say

PANEL = "Components"

_STYLES = {"passed": "green", "failed": "red", "warning": "yellow", "skipped": "dim"}


def command(
    kind: Annotated[str, typer.Argument(help=", ".join(KINDS), autocompletion=lambda: KINDS)],
    name: Annotated[str, typer.Argument(help="As `list` shows it.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="One of its options. Repeatable."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            "--data",
            "--data-dir",
            help="For a reader, a small file in its format. For a dataset, its files' folder.",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="A check whose rule it breaks on purpose. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the conformance checks on a component. Exits with 1 if any fails."""
    from capsule_zoo.registry.config import parse_assignments
    from capsule_zoo.testing import ConformanceError, check_component

    kind = require_kind(kind)
    given = parse_assignments(assignments or ())
    options = {key.removeprefix(f"{kind}."): value for key, value in given.items()}
    if "name" in options:
        raise InputError(f"--set cannot change which {kind} is checked. Give its name as NAME.")
    try:
        results = check_component(kind, {**options, "name": name}, data=data, skip=skip or ())
    except ConformanceError as error:
        results = error.results
    counts = Counter(result.status for result in results)
    if as_json:
        checks = [asdict(result) for result in results]
        print_json({"kind": kind, "name": name, "passed": not counts["failed"], "checks": checks})
    else:
        for result in results:
            line = f"{result.status:8}{result.name}"
            say(f"{line}: {result.detail}" if result.detail else line, style=_STYLES[result.status])
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        say(f"\n{kind} {name}: {tally}", style="bold")
    if counts["failed"]:
        raise typer.Exit(1)
