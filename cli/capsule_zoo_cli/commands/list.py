"""``capsule-zoo list``."""

from typing import Annotated

import typer

from capsule_zoo.registry import KINDS
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say

PANEL = "Components"


def command(
    kind: Annotated[
        str | None, typer.Argument(help=", ".join(KINDS), autocompletion=lambda: KINDS)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the installed components."""
    from capsule_zoo.workflows.catalogue import listing

    found = listing(kind)
    if as_json:
        print_json(found)
        return
    for name, rows in found.items():
        cells = ((row["name"], row["provider"], row["summary"]) for row in rows)
        print_table((name.capitalize(), "Provider", "What it is"), cells, text_columns=3)
        say()
