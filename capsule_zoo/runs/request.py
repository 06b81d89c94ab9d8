"""What a run is asked to be: from a command's plain options to typed settings, and back."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo._base.files import list_paths
from capsule_zoo.images.opening import choose_image_size
from capsule_zoo.kernels import require_backend
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry import default_name, entry_for_class
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.registry.config import (
    COMPONENT_SECTIONS,
    MODEL_SECTIONS,
    SECTIONS,
    Sections,
    merge,
    model_sections,
    read_config,
    sections_from,
)
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.runs.inheriting import find_start
from capsule_zoo.runs.supplied import NOTHING, Supplied
from capsule_zoo.sources.opening import DataSettings, Source
from capsule_zoo.training.settings import TrainSettings

_DATA = {f.name: f"data.{f.name}" for f in fields(DataSettings)}
_DATA["data"], _DATA["data_dir"] = _DATA.pop("source"), _DATA.pop("directory")
_TRAIN = {f.name: f"train.{f.name}" for f in fields(TrainSettings)}
_PLACES = _DATA | _TRAIN | {"inductive": "preprocess.inductive"}
_FLAGS = ["data", "data_dir", "labels", "legend", "split", "validation"]
_FLAGS += ["seed", "init", "epochs", "batch_size"]
_FLAG_OF = {_PLACES[name]: "--" + name.replace("_", "-") for name in _FLAGS}
_FLAG_OF |= {f"{kind}.name": f"--{kind}" for kind in COMPONENT_SECTIONS if kind != "dataset"}
_FOR_TRAINING = ("split", "validation", "buffer", "legend")

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class RunRequest:
    """The choices that are known before the data is opened.

    Attributes:
        sections: All that the user gave, or that a saved config holds.
        train: Good for the seed, device and backend. The recipe fills in the rest.
        start: The model whose weights it starts from, if that has been trained or saved before.
        inherited: What ``start`` settles, unless ``sections`` say otherwise.
    """

    sections: Sections
    source: Source
    train: TrainSettings
    refiner: Component | None = None
    supplied: Supplied = NOTHING
    start: Classifier | None = None
    inherited: Sections = field(default_factory=dict)

    @classmethod
    def from_sections(cls, sections: Sections, supplied: Supplied = NOTHING) -> "RunRequest":
        """Check and resolve a config's sections."""
        train = settings_from(TrainSettings, "train", sections.get("train", {}))
        data = settings_from(DataSettings, "data", sections.get("data", {}))
        if sections.get("data", {}).get("source") is None:
            data = replace(data, source=_choose_default_data(sections))
        start, inherited = find_start(train.init, sections, supplied.model)
        if supplied.data is None:
            source = Source.resolve(data, sections.get("dataset", {}))
        else:
            source = Source(data, in_memory=supplied.data)
        if not (source.dataset or source.is_several or "image_size" in sections.get("data", {})):
            shape = getattr(start or supplied.model, "input_shape", None)
            size = choose_image_size(str(source.settings.source), sections, shape)
            source = replace(source, settings=replace(source.settings, image_size=size))
        refiner = resolve("refiner", sections["refiner"]) if "refiner" in sections else None
        return cls(sections, source, train, refiner, supplied, start, inherited)

    def choose_model(self, data_kind: str, device: torch.device) -> Blueprint:
        """Return the model that was asked for, or the default for this kind of data."""
        backend = self.train.backend
        require_backend(backend, device)
        sections = merge(self.inherited, self.sections)
        return Blueprint.from_sections(sections, data_kind=data_kind, backend=backend)

    def override(self, cls: type[Settings], section: str, defaults: Mapping[str, Any]) -> Settings:
        """Return a section's settings: these defaults, unless the user gave others."""
        layers = (defaults, self.inherited.get(section, {}), self.sections.get(section, {}))
        return settings_from(cls, section, *layers)


def _choose_default_data(sections: Sections) -> str:
    if "name" in sections.get("dataset", {}):
        return str(sections["dataset"]["name"])
    kind = "image"
    if "name" in sections.get("model", {}):
        kind = resolve("model", sections["model"]).cls.usual_data_kind()
    source = default_name(f"{kind} dataset")
    notice(f"No --data was given, so the built-in '{source}' is used.")
    return source


def sections_from_flags(flags: Mapping[str, Any], *, reading_only: bool = False) -> Sections:
    """Return the flags that were given, which are those that are not None, as sections."""
    reading = [name for name in _DATA if name not in _FOR_TRAINING]
    _require_known(flags, reading if reading_only else _PLACES)
    return sections_from({_PLACES[name]: v for name, v in flags.items() if v is not None})


def layers_from_arguments(arguments: Mapping[str, Any]) -> list[Sections]:
    """Return what ``train``'s arguments say about a run, each layer overriding those before it."""
    kinds = (*MODEL_SECTIONS, "refiner")
    _require_known(arguments, [*_PLACES, *kinds, "config", "options"])
    flags = dict(arguments)
    config, options = flags.pop("config", None), flags.pop("options", None)
    parts = {kind: flags.pop(kind, None) for kind in kinds}
    return [
        read_config(config) if config is not None else {},
        model_sections(parts.pop("model")),
        sections_from(parts),
        sections_from_flags(flags),
        sections_from(options or {}),
    ]


def list_data_files(data: Mapping[str, Any]) -> list[str]:
    """Return what a config's ``data`` section names: the cube, the labels and any masks."""
    masks = str(data.get("split")).partition(":")[2]
    names = (data.get("source"), data.get("labels"), data.get("legend"), masks, *masks.split(","))
    return [name.strip() for each in names for name in list_paths(each) if name]


def _require_known(names: Collection[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            raise InputError(f"Unknown argument '{name}'. {choices(name, allowed)}")


def command_words(sections: Sections) -> list[str]:
    """Return the command-line options that ask for these sections."""
    flags: list[str] = []
    assignments: list[str] = []
    for section in SECTIONS:
        for option, value in sections.get(section, {}).items():
            if option == "name" and isinstance(value, type):
                value = entry_for_class(section, value).name
            key = f"{section}.{option}"
            is_text = isinstance(value, str | os.PathLike)
            text = os.fspath(value) if is_text else json.dumps(value, default=str)
            if key not in _FLAG_OF:
                assignments += ["--set", f"{key}={text}"]
            elif isinstance(value, list | tuple):
                flags += [word for path in value for word in (_FLAG_OF[key], str(path))]
            elif value is not None:
                flags += [_FLAG_OF[key], text]
    return flags + assignments
