"""``capsule-zoo export``."""

from pathlib import Path
from typing import Annotated

import typer

from capsule_zoo_cli import options as o
from capsule_zoo_cli.console import JsonFlag, print_json, say
from capsule_zoo_cli.progress import showing_progress

PANEL = "Train and use"


def command(
    run: o.Run,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    force: o.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a saved run to ONNX, preprocessing included."""
    from capsule_zoo import export_onnx

    with showing_progress() as progress:
        progress("Exporting", 0, None)
        result = export_onnx(run, out, force=force)
    if as_json:
        print_json(result)
        return
    say("Input: float32 (batch, {}, {}, {}). Output: scores.".format(*result["input_shape"]))
    say(f"onnxruntime agrees with PyTorch to {result['difference']:.0e}. Saved as {out}")
