"""``capsule-zoo build``."""

from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo import registry
from capsule_zoo_cli import options as o
from capsule_zoo_cli.console import JsonFlag, print_json, print_table, say

PANEL = "Components"


def command(
    model: Annotated[
        str,
        typer.Argument(
            help="A model's name, or a YAML file.",
            autocompletion=lambda: registry.list_components("model"),
        ),
    ],
    input_shape: Annotated[
        str | None, typer.Option(metavar="C,H,W", help="Default: the model's.")
    ] = None,
    num_classes: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the model's.")
    ] = None,
    frontend: o.Frontend = None,
    routing: o.Routing = None,
    squash: o.Squash = None,
    decoder: o.Decoder = None,
    loss: o.Loss = None,
    assignments: o.Set = None,
    config: o.Config = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the weights.")] = 0,
    device: o.Device = None,
    backend: o.Backend = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Save it: a folder or a .safetensors file.")
    ] = None,
    force: o.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Assemble a model, run one batch, and show its layers, shapes and parameters."""
    arguments = o.call_arguments(locals())
    from capsule_zoo.workflows.build import build

    summary = build(**arguments)
    if as_json:
        print_json(summary)
        return
    parts = ", ".join(f"{kind} {name}" for kind, name in summary["components"].items())
    say(f"{summary['model']}: {parts}\n", style="bold")
    rows = [("input", "", _shape(summary["input_shape"]), "")]
    for layer in summary["layers"]:
        kind = layer["type"] + (f" ({layer['backend']})" if layer["backend"] else "")
        rows.append(
            (layer["name"], kind, _shape(layer["output_shape"]), f"{layer['parameters']:,}")
        )
    print_table(("Layer", "Type", "Output", "Parameters"), rows, text_columns=3)
    say(f"\n{summary['parameters']:,} parameters")
    if out is not None:
        say(f"Saved, untrained, in {out}")


def _shape(shape: list[int] | None) -> str:
    return " x ".join(map(str, shape or ()))
