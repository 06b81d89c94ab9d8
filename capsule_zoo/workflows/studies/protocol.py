"""What the studies share: their description, which the built-ins provide, and a CNN's size."""

import tomllib
from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from capsule_zoo.contracts import InputShape
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.summary import count_parameters
from capsule_zoo.registry import default_name
from capsule_zoo.registry.config import merge
from capsule_zoo.runs.request import layers_from_arguments

Arguments = Mapping[str, Any]
"""Those of ``train``."""

_WIDTHS = range(1, 1 << 14)


def read_protocol(study: str) -> dict[str, Any]:
    """Return the data, models and budget of a study."""
    return tomllib.loads(Path(default_name("studies")).read_text("utf-8"))[study]


def count_weights(arguments: Arguments, shape: InputShape, classes: int) -> int:
    """Return the size of the model that these arguments describe."""
    blueprint = Blueprint.from_sections(merge(*layers_from_arguments(arguments)))
    with torch.device("meta"):
        return count_parameters(blueprint.model.build(shape, classes, blueprint.parts))


def match_size(
    cnn: Arguments, size: int, shape: InputShape, classes: int, *, depth: int = 1
) -> dict[str, Any]:
    """Give the CNN the narrowest ``depth`` hidden layers with which it has at least this size."""

    def widen(width: int) -> dict[str, Any]:
        return {**cnn, "model": cnn["model"] | {"hidden": [width] * depth}}

    narrower = bisect_left(_WIDTHS, size, key=lambda w: count_weights(widen(w), shape, classes))
    return widen(narrower + 1)
