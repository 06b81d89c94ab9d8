"""``list``, ``info``, ``build``, ``check`` and ``new-plugin``."""

import json
import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from capsule_zoo._base.errors import InputError
from capsule_zoo.registry import KINDS, canonical, entries, find, list_components, require_kind
from capsule_zoo.registry.docstrings import description
from capsule_zoo.registry.options import REQUIRED, describe, options_of
from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import format_shape, offer_json, print_table, say, tell
from capsule_zoo_cli.declaring import Commands, argument, option

commands = Commands("Components")

_KIND = argument("kind", ", ".join(KINDS), autocompletion=lambda: KINDS)
_ANY_KIND = argument("kind", ", ".join(KINDS), default=None, autocompletion=lambda: KINDS)
_NAME = argument("name", "As `list` shows it.")
_STYLES = {"passed": "green", "failed": "red", "warning": "yellow", "skipped": "dim"}


@commands.add("list", _ANY_KIND, shared.JSON)
def list_installed(kind: str | None = None) -> None:
    """List the installed components."""
    found = {}
    for each in KINDS if kind is None else [require_kind(kind)]:
        rows = [(name, entry.provider, entry.summary()) for name, entry in entries(each).items()]
        print_table((each.capitalize(), "Provider", "What it is"), rows, text_columns=3)
        found[each] = [dict(zip(("name", "provider", "summary"), row, strict=True)) for row in rows]
    offer_json(found)


@commands.add("info", _KIND, _NAME, shared.JSON)
def info(kind: str, name: str) -> None:
    """Show a component's formula, source, options and defaults."""
    entry = find(kind, name)
    kind, cls = entry.kind, entry.load()
    text, declared, options = description(cls), _list_declarations(kind, cls), option_rows(cls)
    origin = {key: getattr(entry, key) for key in ("kind", "name", "provider", "version")}
    offer_json(origin | {"description": text, "declares": declared, "options": options})
    say("{kind} {name}, from {provider} {version}".format(**origin), style="bold")
    say(f"\n{text.replace('``', '')}\n")
    if declared:
        say("; ".join(f"{key}: {_plain(value)}" for key, value in declared.items()) + "\n")
    if not options:
        say("It has no options.")
        return
    rows = [(f"{kind}.{o['name']}", _plain(o["default"]), o["type"], o["help"]) for o in options]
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
    *shared.OUTPUT,
)
def build(**arguments: Any) -> None:
    """Assemble a model, run one batch, and show its layers, shapes and parameters."""
    from capsule_zoo.workflows.build import build

    summary = build(**arguments)
    offer_json(summary)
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
def check(kind: str, name: str, **arguments: Any) -> None:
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
    checks = [asdict(result) for result in results]
    offer_json({"kind": kind, "name": name, "passed": not counts["failed"], "checks": checks})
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


def option_rows(cls: type) -> list[dict[str, Any]]:
    """Return the name, allowed values, default and help of each option of a class, for JSON."""
    rows = []
    for each in options_of(cls).values():
        default = "required" if each.default is REQUIRED else each.default
        kind = describe(each.annotation)
        rows.append({"name": each.name, "type": kind, "default": default, "help": each.help})
    return list(json.loads(json.dumps(rows, default=repr), parse_constant=lambda c: str(float(c))))


def _list_declarations(kind: str, cls: Any) -> dict[str, Any]:
    if kind == "routing":
        from capsule_zoo.layers.routed import has_fast_path

        declared = {"squash": cls.default_squash, "loss": cls.default_loss}
        return declared | {"competition": cls.competition, "fused kernels": has_fast_path(cls)}
    if kind == "squash":
        return {"lengths below 1": cls.bounded}
    return dict(cls.defaults) if kind == "model" else {}


def _plain(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
