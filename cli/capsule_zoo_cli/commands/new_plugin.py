"""``capsule-zoo new-plugin``."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo.registry import KINDS, canonical
from capsule_zoo_cli.console import say, tell
from capsule_zoo_cli.options import Force

PANEL = "Components"


def command(
    kind: Annotated[str, typer.Argument(help=", ".join(KINDS), autocompletion=lambda: KINDS)],
    name: Annotated[str, typer.Argument(help="Its name: letters, digits and hyphens.")],
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder.", show_default="NAME-KIND")
    ] = None,
    force: Force = False,
) -> None:
    """Write an installable plugin package, with a working component and a passing test."""
    from capsule_zoo.testing import new_plugin

    folder = new_plugin(kind, name, out, force=force)
    say(str(folder))
    # Without a slash, pip would take the folder's name for a package to download.
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    tell(
        f"Next:\n  pip install -e {place}\n  capsule-zoo check {canonical(kind)} {canonical(name)}"
    )
