"""``list``, ``info``, ``build``, ``check`` and ``new-plugin``."""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from capsule_zoo._base.errors import InputError
from capsule_zoo.registry import KINDS, canonical, list_components, require_kind
from capsule_zoo.workflows.catalogue import describe_component, list_catalogue
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import format_shape, print_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, argument, option

commands = Commands("Components")

_KIND = argument("kind", ", ".join(KINDS), autocompletion=lambda: KINDS)
_ANY_KIND = argument("kind", ", ".join(KINDS), default=None, autocompletion=lambda: KINDS)
_NAME = argument("name", "As `list` shows it.")
_STYLES = {"passed": "green", "failed": "red", "warning": "yellow", "skipped": "dim"}


@commands.add("list", _ANY_KIND, shared.JSON)
def list_installed(as_json: bool, kind: str | None = None) -> None:
    """List the installed components."""
    found = list_catalogue(kind)
    if as_json:
        print_json(found)
        return
    for name, rows in found.items():
        cells = ((row["name"], row["provider"], row["summary"]) for row in rows)
        print_table((name.capitalize(), "Provider", "What it is"), cells, text_columns=3)


@commands.add("info", _KIND, _NAME, shared.JSON)
def info(kind: str, name: str, as_json: bool) -> None:
    """Show a component's formula, source, options and defaults."""
    found = describe_component(kind, name)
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
    rows = [
        (f"{found['kind']}.{row['name']}", _plain(row["default"]), row["type"], row["help"])
        for row in found["options"]
    ]
    print_table(("--set", "Default", "Takes", "Meaning"), rows, text_columns=4)


@commands.add(
    "build",
    argument("model", "A name or a YAML file.", autocompletion=lambda: list_components("model")),
    option("--input-shape", "C,H,W", "Default: the model's."),
    option("--num-classes", "N", "Default: the model's.", int),
    option("--seed", "N", "Seeds the weights.", int),
    option("--out", "PATH", "Save it: a folder or a .safetensors file.", Path),
    *shared.PARTS,
    shared.DEVICE,
    shared.BACKEND,
    shared.FORCE,
    shared.JSON,
)
def build(as_json: bool, **arguments: Any) -> None:
    """Assemble a model, run one batch, and show its layers, shapes and parameters."""
    from capsule_zoo.workflows.build import build

    summary = build(**arguments)
    if as_json:
        print_json(summary)
        return
    parts = ", ".join(f"{kind} {name}" for kind, name in summary["components"].items())
    say(f"{summary['model']}: {parts}\n", style="bold")
    rows = [("input", "", format_shape(summary["input_shape"]), "")]
    for layer in summary["layers"]:
        kind = layer["type"] + (f" ({layer['backend']})" if layer["backend"] else "")
        shape = format_shape(layer["output_shape"] or ())
        rows.append((layer["name"], kind, shape, f"{layer['parameters']:,}"))
    print_table(("Layer", "Type", "Output", "Parameters"), rows, text_columns=3)
    say(f"{summary['parameters']:,} parameters")
    if "out" in arguments:
        say(f"Saved, untrained, in {arguments['out']}")


@commands.add(
    "check",
    _KIND,
    _NAME,
    shared.set_option("One of its options"),
    option("--data --data-dir", "PATH", "A reader's small sample, or a data set's folder.", Path),
    option("--skip", "CHECK", "A check whose rule it breaks on purpose; repeatable.", list[str]),
    shared.JSON,
)
def check(kind: str, name: str, as_json: bool, **arguments: Any) -> None:
    """Run the conformance checks on a component. Exits with 1 if any fails."""
    from capsule_zoo.testing import ConformanceError, check_component

    kind, given = require_kind(kind), arguments.pop("options", {})
    options = {key.removeprefix(f"{kind}."): value for key, value in given.items()}
    if "name" in options:
        raise InputError(f"--set cannot change which {kind} is checked. Give its name as NAME.")
    try:
        results = check_component(kind, {**options, "name": name}, **arguments)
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


@commands.add(
    "new-plugin",
    _KIND,
    argument("name", "Its name: letters, digits and hyphens."),
    option("--out", "DIR", "A new or empty folder; by default NAME-KIND.", Path),
    shared.FORCE,
)
def new_plugin(kind: str, name: str, out: Path | None = None, force: bool = False) -> None:
    """Write an installable plugin package, with a working component and a passing test."""
    from capsule_zoo.testing import new_plugin

    folder = new_plugin(kind, name, out, force=force)
    say(str(folder))
    # Without a slash, pip would take the folder's name for a package to download.
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    tell(f"Next:\n  pip install -e {place}")
    tell(f"  capsule-zoo check {canonical(kind)} {canonical(name)}")


def _plain(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
