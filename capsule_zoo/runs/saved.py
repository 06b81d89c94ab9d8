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
from capsule_zoo.models.instances import find_instance_name, name_module, put_in_place
from capsule_zoo.registry import LOCAL, find
from capsule_zoo.registry.config import (
    FORMAT_VERSION,
    MODEL_SECTIONS,
    Sections,
    require_format,
    saved_sections,
)
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import (
    Classifier,
    ImageClassifier,
    SceneClassifier,
    TrainingImages,
    attach_classifier,
)
from capsule_zoo.runs.folder import CONFIG, MODEL
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.transfer.training_scene import Sensor, TrainingScene
from capsule_zoo.training.loop import add_prefix, take_prefixed
from capsule_zoo.training.world import choose_device

_KEY = "capsule_zoo"


def save(classifier: Classifier, path: Path) -> None:
    """Write the file, which ``load`` reads with no other beside it."""
    tensors = add_prefix("state", classifier.state_dict())
    header: dict[str, Any] = {
        "config": classifier.config,
        "network_input_shape": classifier.network.input_shape,
        "class_ids": classifier.class_ids,
        "class_names": classifier.class_names,
    }
    origins = [classifier.origin, *classifier.earlier]
    for place, origin in enumerate(origins):
        for name, value in asdict(origin).items():
            if isinstance(value, np.ndarray):
                tensors[_prefix(place) + name] = torch.from_numpy(value)
            else:
                header[_prefix(place) + name] = value
    write_tensors(path, tensors, header | {"earlier": len(classifier.earlier)})


def _prefix(place: int) -> str:
    return f"earlier_{place}_" if place else ""


def load(
    run: StrPath, *, model: nn.Module | None = None, device: str = "cpu", backend: str = "auto"
) -> Classifier:
    """Load a run folder, or its ``model.safetensors``, as a module in evaluation mode.

    ``model`` takes the weights of a module that a program built itself, as the file holds no code.
    """
    path, place = model_file(run), choose_device(device)
    tensors, header = read_tensors(path)
    try:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items() if "." not in name}
        classifier = _rebuild(header | arrays, path, backend, model)
        classifier.load_state_dict(take_prefixed("state", tensors))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path}: its weights and description do not fit the installed components ({cause}). "
            "Install the plugin versions that the run's config.yaml lists, or copy the file again."
        ) from error
    attach_classifier(classifier.network, classifier)
    if model is not None:
        attach_classifier(model, classifier)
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


def saved_model_sections(config: Mapping[str, Any], origin: StrPath) -> Sections:
    """Return what builds a run's model again, which needs no data set's or refiner's plugin."""
    needed = ("format_version", "providers", "preprocess", *MODEL_SECTIONS)
    return saved_sections({key: config[key] for key in needed if key in config}, origin)


def _rebuild(
    stored: dict[str, Any], path: Path, backend: str, model: nn.Module | None
) -> Classifier:
    config, ids, names = stored["config"], stored["class_ids"], stored["class_names"]
    if name := find_instance_name(config):
        _require_instance(name, model, path)
    sections = saved_model_sections(config, path)
    kind = "scene" if stored.get("sensor") else "image"
    blueprint = Blueprint.from_sections(sections, data_kind=kind, backend=backend)
    network = blueprint.rebuild(stored["network_input_shape"], len(ids))
    if model is not None:
        network = put_in_place(model, network)
    places = range(1 + stored.get("earlier", 0))
    origin, *earlier = (_read_origin(stored, _prefix(place), kind) for place in places)
    classifier: Classifier
    if kind == "image":
        classifier = ImageClassifier(nn.Identity(), network, ids, names, config, origin)
    else:
        settings = settings_from(PreprocessSettings, "preprocess", sections["preprocess"])
        preprocessor = Preprocessor(origin.sensor.bands, settings)
        classifier = SceneClassifier(preprocessor, network, ids, names, config, origin)
    classifier.earlier = earlier
    return classifier


def _require_instance(name: str, model: nn.Module | None, path: Path) -> None:
    if model is not None:
        name_module(model, name)
    try:
        find("model", f"{LOCAL}:{name}")
    except InputError:
        raise InputError(
            f"{path}: holds the weights of a module that a program built itself. Build it again in "
            "Python, and call capsule_zoo.load(run, model=module)."
        ) from None


def _read_origin(stored: dict[str, Any], prefix: str, kind: str) -> Any:
    cls = TrainingImages if kind == "image" else TrainingScene
    values = {f.name: stored[prefix + f.name] for f in fields(cls) if prefix + f.name in stored}
    if kind == "scene":
        values["sensor"] = Sensor(**values["sensor"])
    return cls(**values)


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
