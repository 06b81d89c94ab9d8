"""The application, with its commands in the order in which ``--help`` lists them."""

import typer

import capsule_zoo
from capsule_zoo_cli.commands import accuracy, components, data, machine, runs, studies
from capsule_zoo_cli.console import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for topic in (runs, studies, accuracy, data, components, machine):
    app.registered_commands += topic.commands.registered


@app.callback(invoke_without_command=True)
def main(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Capsule networks from interchangeable parts, for images and hyperspectral scenes."""
    if version:
        say(f"capsule-zoo {capsule_zoo.__version__}")
        raise typer.Exit
