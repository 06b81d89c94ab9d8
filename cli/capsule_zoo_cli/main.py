"""The application, with its commands in the order in which ``--help`` lists them."""

from typing import Annotated

import typer

import capsule_zoo
from capsule_zoo_cli.commands import components, data, machine, saved_runs, training
from capsule_zoo_cli.console import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for topic in (training, saved_runs, data, components, machine):
    app.registered_commands += topic.commands.registered


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"capsule-zoo {capsule_zoo.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Capsule networks from interchangeable parts, for images and hyperspectral scenes."""
