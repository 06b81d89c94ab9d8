"""Safetensors files that carry a JSON header: the format of models and checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import atomic_path
from capsule_zoo.registry.config import FORMAT_VERSION, require_format

_KEY = "capsule_zoo"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write the file atomically."""
    # The copy also separates tensors that share storage, which the format refuses.
    dense = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    metadata = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **header})}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(dense, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors and header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            version = header["format_version"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except KeyError:
        raise InputError(f"{path}: was not written by capsule-zoo. Pass a run folder.") from None
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: is damaged ({error}). Copy it again from its run.") from error
    require_format(version, path)
    return tensors, header
