"""Declaring commands from shared options, and turning their errors into exit codes."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand
from typer.models import CommandInfo

from capsule_zoo._base.errors import InputError, RunError, logger
from capsule_zoo._base.files import list_paths
from capsule_zoo.registry.config import parse_assignments
from capsule_zoo.training.interrupts import stop_on_termination
from capsule_zoo_cli.console import tell, wants_json

Parameter = inspect.Parameter
Command = Callable[..., None]

# These options take one file or several, and reach a command as a list only if there are several.
_FILES = ("data", "labels")


def option(
    flags: str, metavar: str | None, text: str, kind: Any = str, *, name: str = "", **more: Any
) -> Parameter:
    """Declare an option. It reaches the command as ``name``, by default that of its first flag."""
    name = name or flags.split()[0].removeprefix("--").replace("-", "_")
    default = more.pop("default", None)
    declared = typer.Option(default, *flags.split(), metavar=metavar, help=text, **more)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


def switch(flag: str, text: str, **more: Any) -> Parameter:
    """Declare an option that takes no value."""
    return option(flag, None, text, bool, **more)


def argument(name: str, text: str, kind: Any = str, default: Any = ..., **more: Any) -> Parameter:
    """Declare a positional argument."""
    declared = typer.Argument(default, help=text, **more)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


def in_panel(title: str, *options: Parameter) -> tuple[Parameter, ...]:
    """Have ``--help`` show these options under one title."""
    for each in options:
        each.default.rich_help_panel = title
    return options


class Commands:
    """The commands of one topic, which ``--help`` shows under the title ``panel``."""

    def __init__(self, panel: str) -> None:
        self.panel = panel
        self.registered: list[CommandInfo] = []

    def add(self, name: str, *parameters: Parameter) -> Callable[[Command], Command]:
        """Make a function a command. It is passed only what was given, so defaults stand once."""

        def register(function: Command) -> Command:
            def callback(**values: Any) -> None:
                _run(function, {key: value for key, value in values.items() if value is not None})

            vars(callback)["__signature__"] = inspect.Signature(parameters)
            shown: dict[str, Any] = {"help": function.__doc__, "rich_help_panel": self.panel}
            self.registered.append(CommandInfo(name, cls=_Strict, callback=callback, **shown))
            return function

        return register


class _Strict(TyperCommand):
    """Refuses an option that is empty or given twice, which would be ignored in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._repeat_flags(args)
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        given: list[Any] = [] if ctx.resilient_parsing else order
        for each in given:
            is_repeatable = each.multiple or getattr(each, "is_flag", False)
            is_empty = "" in list_paths(values.get(each.name))
            if is_empty or (given.count(each) > 1 and not is_repeatable):
                fault = "is empty" if is_empty else "is given twice"
                tell(f"Error: {each.opts[0]} takes one value, and {fault}.", style="red")
                raise typer.Exit(2)
        return super().parse_args(ctx, args)

    def _repeat_flags(self, args: list[str]) -> list[str]:
        """Read ``--data a b``, as a shell makes of a pattern, unless b may be the run."""
        has_argument = any(each.param_type_name == "argument" for each in self.params)
        if not args or (has_argument and args[0].startswith("-")):
            return args
        flags = [each.opts[0] for each in self.params if each.name in _FILES and each.multiple]
        words = args[:2]
        for word in args[2:]:
            is_further = words[-2] in flags and not word.startswith("-")
            words += [words[-2], word] if is_further else [word]
        return words


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"Note: {record.getMessage()}", style="yellow")


def _run(command: Command, arguments: dict[str, Any]) -> None:
    handler, earlier = _NoticeHandler(), wants_json.set(arguments.pop("json", False))
    for name in _FILES:
        if isinstance(arguments.get(name), list) and len(arguments[name]) == 1:
            arguments[name] = arguments[name][0]
    logger.addHandler(handler)
    try:
        with stop_on_termination():
            if "options" in arguments:
                arguments["options"] = parse_assignments(arguments["options"])
            command(**arguments)
    except (InputError, RunError) as error:
        tell(f"Error: {error}", style="red")
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as stop:
        tell(str(stop) or "Interrupted.")
        raise typer.Exit(getattr(stop, "exit_code", 130)) from None
    finally:
        logger.removeHandler(handler)
        wants_json.reset(earlier)
