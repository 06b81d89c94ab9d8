"""The application: it gathers the commands and turns errors into messages and exit codes."""

import functools
import importlib
import logging
import pkgutil
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import capsule_zoo
from capsule_zoo._base.errors import InputError, RunError, logger
from capsule_zoo.training.interrupts import stop_on_termination
from capsule_zoo_cli import commands
from capsule_zoo_cli.console import say, tell

PANELS = ("Train and use", "Data", "Components", "This machine")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"Note: {record.getMessage()}", style="yellow")


class _Command(TyperCommand):
    """Refuses an option that is given twice, where the parser would keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1 and not ctx.resilient_parsing:
                tell(f"Error: {option.opts[0]} takes one value. Give it once.", style="red")
                raise typer.Exit(2)
        return super().parse_args(ctx, args)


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


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        handler = _NoticeHandler()
        logger.addHandler(handler)
        try:
            with stop_on_termination():
                command(*args, **kwargs)
        except (InputError, RunError) as error:
            tell(f"Error: {error}", style="red")
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except KeyboardInterrupt as stop:
            tell(str(stop) or "Interrupted.")
            raise typer.Exit(getattr(stop, "exit_code", 130)) from None
        finally:
            logger.removeHandler(handler)

    return run


def _add_commands() -> None:
    modules = {
        found.name: importlib.import_module(f"{commands.__name__}.{found.name}")
        for found in pkgutil.iter_modules(commands.__path__)
    }
    for name, module in sorted(modules.items(), key=lambda item: PANELS.index(item[1].PANEL)):
        add = app.command(name.replace("_", "-"), cls=_Command, rich_help_panel=module.PANEL)
        add(_guarded(module.command))


_add_commands()
