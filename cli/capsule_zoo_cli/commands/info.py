"""``capsule-zoo info``."""

from typing import Annotated

import typer

from capsule_zoo.registry import KINDS
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say

PANEL = "Components"


def command(
    kind: Annotated[str, typer.Argument(help=", ".join(KINDS), autocompletion=lambda: KINDS)],
    name: Annotated[str, typer.Argument(help="As `list` shows it.")],
    as_json: JsonFlag = False,
) -> None:
    """Show a component's formula, source, options and defaults."""
    from capsule_zoo.workflows.catalogue import details

    found = details(kind, name)
    if as_json:
        print_json(found)
        return
    say("{kind} {name}, from {provider} {version}".format(**found), style="bold")
    say(f"\n{found['description'].replace('``', '')}\n")
    if found["declares"]:
        say("; ".join(f"{key}: {_plain(value)}" for key, value in found["declares"].items()) + "\n")
    if not found["options"]:
        say("It has no options.")
        return
    rows = (
        (f"{found['kind']}.{row['name']}", _plain(row["default"]), row["type"], row["help"])
        for row in found["options"]
    )
    print_table(("--set", "Default", "Takes", "Meaning"), rows, text_columns=4)


def _plain(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
