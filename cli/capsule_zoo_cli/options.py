"""Options that several commands share, and the call arguments that they stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError

_COMPONENTS = "Components"
_TRAINING = "Training"
_MACHINE = "Machine"
_DATA = "Data and split"


def _option(flag: str, metavar: str, text: str, panel: str | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel)


def _switch(flag: str, text: str, panel: str | None = None) -> Any:
    return typer.Option(flag, help=text, rich_help_panel=panel)


def _component(kind: str, text: str) -> Any:
    return typer.Option(
        f"--{kind}",
        metavar="NAME",
        help=text,
        rich_help_panel=_COMPONENTS,
        autocompletion=lambda: registry.list_components(kind),
    )


Run = Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")]
Data = Annotated[str | None, _option("--data", "PATH", "A file, folder or data set's name.", _DATA)]
Split = Annotated[
    str | None,
    _option(
        "--split",
        "SPLIT",
        "`random:10%` (the default), `per-class:N`, `blocks:50%`, `fields:50%`, `all` or "
        "`mask:FILE`.",
        _DATA,
    ),
]
Validation = Annotated[
    str | None,
    _option("--validation", "P%", "Keep this share of the training side to pick an epoch.", _DATA),
]
Buffer = Annotated[
    int | None,
    _option("--buffer", "PIXELS", "The gap that a blocks split leaves; default one window.", _DATA),
]
Inductive = Annotated[
    bool | None, _switch("--inductive", "Fit preprocessing on training pixels alone.", _DATA)
]
Model = Annotated[
    str | None,
    _component("model", "A name or YAML file; hybrid-capsnet for a scene, else original-capsnet."),
]
Frontend = Annotated[str | None, _component("frontend", "Swap the front end.")]
Routing = Annotated[str | None, _component("routing", "Swap the routing.")]
Squash = Annotated[str | None, _component("squash", "Swap the squash.")]
Decoder = Annotated[str | None, _component("decoder", "Swap the decoder.")]
Loss = Annotated[str | None, _component("loss", "Swap the loss.")]
Refiner = Annotated[str | None, _component("refiner", "Refine a scene's map.")]
Set = Annotated[
    list[str] | None,
    _option(
        "--set", "KEY=VALUE", "Any option, such as routing.iterations=5; repeatable.", _COMPONENTS
    ),
]
Config = Annotated[
    Path | None, _option("--config", "FILE", "A run's config.yaml; flags override it.", _COMPONENTS)
]
Seed = Annotated[int | None, _option("--seed", "N", "Seeds the split and training.", _TRAINING)]
Epochs = Annotated[int | None, _option("--epochs", "N", "Default: the model's.", _TRAINING)]
BatchSize = Annotated[int | None, _option("--batch-size", "N", "Default: the model's.", _TRAINING)]
Precision = Annotated[str | None, _option("--precision", "TYPE", "fp32, bf16 or fp16.", _TRAINING)]
Compile = Annotated[bool | None, _switch("--compile", "Train through torch.compile.", _TRAINING)]
Tensorboard = Annotated[bool | None, _switch("--tensorboard", "Write TensorBoard logs.", _TRAINING)]
Device = Annotated[
    str | None, _option("--device", "DEVICE", "auto (CUDA if present), cpu or cuda.", _MACHINE)
]
Backend = Annotated[
    str | None, _option("--backend", "NAME", "auto, reference, torch, native or triton.", _MACHINE)
]
Devices = Annotated[int | None, _option("--devices", "N", "Start N processes.", _MACHINE)]
Force = Annotated[
    bool, _switch("--force", "Replace earlier output of capsule-zoo; never another file.")
]


def call_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a command's parameters into those of the library's call of the same name."""
    from capsule_zoo.registry.config import parse_assignments

    arguments = {k: v for k, v in given.items() if v is not None and k != "as_json"}
    if "assignments" in arguments:
        assignments = arguments.pop("assignments")
        keys = [registry.canonical(text.partition("=")[0]) for text in assignments]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"--set {repeated[0]} takes one value. Give it once.")
        arguments["options"] = parse_assignments(assignments)
    return arguments


def with_refiner_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Fold ``--set`` into ``refiner``: all else about a saved run is settled."""
    from capsule_zoo.registry.config import sections_from

    sections = sections_from(arguments.pop("options", {}))
    if others := sorted(set(sections) - {"refiner"}):
        raise InputError(f"--set {others[0]}.*: a saved run takes only refiner.* options.")
    if sections:
        arguments["refiner"] = {"name": arguments.get("refiner"), **sections["refiner"]}
    return arguments
