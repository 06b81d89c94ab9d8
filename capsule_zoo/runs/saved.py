"""A classifier's file: weights and preprocessing as safetensors, the config in their header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, atomic_path, user_path
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.config import (
    FORMAT_VERSION,
    MODEL_SECTIONS,
    require_format,
    saved_sections,
)
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Classifier, ImageClassifier, SceneClassifier, TrainingImages
from capsule_zoo.runs.folder import CONFIG, MODEL
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.transfer.training_scene import Sensor, TrainingScene
from capsule_zoo.training.loop import add_prefix, take_prefixed
from capsule_zoo.training.world import choose_device, own_randomness

_KEY = "capsule_zoo"


def save(classifier: Classifier, path: Path) -> None:
    """Write the file, which ``load`` reads with no other beside it."""
    tensors = add_prefix("state", classifier.state_dict())
    header = {
        "config": classifier.config,
        "network_input_shape": classifier.network.input_shape,
        "class_ids": classifier.class_ids,
        "class_names": classifier.class_names,
    }
    for name, value in asdict(classifier.origin).items():
        if isinstance(value, np.ndarray):
            tensors[name] = torch.from_numpy(value)
        else:
            header[name] = value
    write_tensors(path, tensors, header)


def load(run: StrPath, *, device: str = "cpu", backend: str = "auto") -> Classifier:
    """Load a run folder, or its ``model.safetensors``, as a module in evaluation mode."""
    path, place = model_file(run), choose_device(device)
    tensors, header = read_tensors(path)
    try:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items() if "." not in name}
        with own_randomness(torch.device("cpu")):
            classifier = _rebuild(header | arrays, path, backend)
        classifier.load_state_dict(take_prefixed("state", tensors))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path}: its weights and description do not fit the installed components ({cause}). "
            "Install the plugin versions that the run's config.yaml lists, or copy the file again."
        ) from error
    return classifier.to(place).eval()


def model_file(run: StrPath) -> Path:
    """Return the model file that ``run`` is or holds."""
    path = user_path(run)
    if path.is_file():
        return path
    if (path / MODEL).is_file():
        return path / MODEL
    if (path / CONFIG).is_file():
        raise InputError(f"{run}: this run is unfinished. Run: capsule-zoo train --resume {run}")
    cause = f"holds no {MODEL}" if path.is_dir() else "no such run"
    raise InputError(f"{run}: {cause}. Pass a folder that `capsule-zoo train` wrote.")


def _rebuild(stored: dict[str, Any], path: Path, backend: str) -> Classifier:
    config, ids, names = stored["config"], stored["class_ids"], stored["class_names"]
    # Predicting needs neither the data set's plugin nor the refiner's.
    needed = ("format_version", "providers", "preprocess", *MODEL_SECTIONS)
    sections = saved_sections({key: config[key] for key in needed if key in config}, path)
    kind = "scene" if stored.get("sensor") else "image"
    blueprint = Blueprint.from_sections(sections, data_kind=kind, backend=backend)
    network = blueprint.for_restoring().build(stored["network_input_shape"], len(ids))
    if kind == "image":
        images = _fill_fields(TrainingImages, stored)
        return ImageClassifier(nn.Identity(), network, ids, names, config, images)
    scene = _fill_fields(TrainingScene, stored | {"sensor": Sensor(**stored["sensor"])})
    settings = settings_from(PreprocessSettings, "preprocess", sections["preprocess"])
    preprocessor = Preprocessor(scene.sensor.bands, settings)
    return SceneClassifier(preprocessor, network, ids, names, config, scene)


def _fill_fields(cls: Any, stored: dict[str, Any]) -> Any:
    return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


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
