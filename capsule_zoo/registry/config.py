"""Configs: sections of options from a file, flags and ``--set``, merged in that order."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo._base.files import StrPath, StrPaths, list_paths, user_path
from capsule_zoo._base.yamlfiles import plain, read_mapping
from capsule_zoo.registry.components import Component, Spec, as_section
from capsule_zoo.registry.options import option_key

FORMAT_VERSION = 2
MODEL_SECTIONS = ("model", *registry.SLOTS)
COMPONENT_SECTIONS = (*MODEL_SECTIONS, "refiner", "dataset")
SECTIONS = (*COMPONENT_SECTIONS, "data", "preprocess", "augment", "train")

Sections = dict[str, dict[str, Any]]

# A saved config names every component. Those that were only defaults give way when the component
# that chose them is swapped, so that `--config run/config.yaml --routing em` means what it says.
_IMPLIED = "_implied"
_CHOOSES = {"model": registry.SLOTS, "routing": ("squash", "loss")}
# What a saved config says about its run, without setting anything.
_RECORDS = ("providers", "versions", "command", "supplied", "chosen")
_OF_THE_LABELS = ("labels_key", "labels_crs", "index_base")
_OF_THE_FILES = ("labels", *_OF_THE_LABELS, "cube_key", "axes", "directory")
# Keys that a person would write at the top of a file, because they are flags.
_SHORTHANDS = dict.fromkeys(("seed", "epochs", "batch_size", "device", "backend"), "train")
_SHORTHANDS |= dict.fromkeys(("split", "validation", "labels"), "data")


def sections_from(document: Mapping[str, Any]) -> Sections:
    """Return a mapping as sections. Keys may be dotted, and a component may be just its name."""
    if not isinstance(document, Mapping):
        raise InputError(f"Options are a mapping like {{'train.epochs': 5}}, not {document!r}.")
    sections: Sections = {}
    for spelling, value in document.items():
        section, _, option = option_key(spelling).partition(".")
        if section in _SHORTHANDS and not option:
            section, option = _SHORTHANDS[section], section
        if section not in SECTIONS:
            raise InputError(f"Unknown section '{section}'. {choices(section, SECTIONS)}")
        if option:
            given = {option: value}
        elif section in COMPONENT_SECTIONS or value is None or isinstance(value, Mapping):
            given = as_section(section, value)
        elif section == "data":
            given = {"source": value}
        else:
            raise InputError(f"'{section}' holds options, like {section}.NAME=1, not {value!r}.")
        if given:
            sections.setdefault(section, {}).update(given)
    return sections


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split each ``section.option=value`` of ``--set``."""
    parsed: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, like routing.iterations=5.")
        if option_key(key) in map(option_key, parsed):
            raise InputError(f"--set {key.strip()} takes one value. Give it once.")
        parsed[key.strip()] = value.strip()
    return parsed


def read_config(path: StrPath) -> Sections:
    """Read a config file, or the one in a run folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputError("config is the path of a YAML file. Pass a mapping as options instead.")
    path = user_path(path)
    path = path / "config.yaml" if path.is_dir() else path
    return saved_sections(read_mapping(path), path)


def saved_sections(document: Mapping[str, Any], origin: StrPath) -> Sections:
    """Return the sections of a config, each component tied to the distribution that it records."""
    document = {option_key(key): value for key, value in document.items()}
    version = document.pop("format_version", FORMAT_VERSION)
    require_format(version, origin)
    providers = document.get("providers") or {}
    document = {k: v for k, v in document.items() if k not in _RECORDS}
    try:
        sections = sections_from(document)
        if str(version) == "1" and "preprocess" in sections:
            sections = _keep_format_1_recipe(sections)
        for kind, record in as_section("provider", providers).items():
            section, record = sections.get(kind, {}), as_section("provider", record)
            if "name" in section and _same_name(section["name"], record.get("name")):
                section["name"] = _installed_name(kind, str(section["name"]), record)
                if record.get("default"):
                    sections.setdefault(_IMPLIED, {})[kind] = True
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return sections


def _keep_format_1_recipe(sections: Sections) -> Sections:
    """Format 1 had one scale and no teacher, and its blocks lay a whole window apart."""
    earlier: Sections = {"preprocess": {"scales": [], "texture": 0}, "augment": {"unlabelled": 0.0}}
    data, preprocess = sections.get("data", {}), sections["preprocess"]
    if str(data.get("split")).lower().startswith("blocks") and data.get("buffer") is None:
        with suppress(KeyError, TypeError):  # Edited by hand: its own checks say what is wrong.
            data["buffer"] = preprocess["window"] + 2 * sum(preprocess["smoothing"])
    return merge(earlier, sections)


def require_format(version: object, origin: StrPath) -> None:
    """Refuse a file from a release whose format this one does not know."""
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(
            f"{origin}: has format version {version}, and this capsule-zoo reads up to "
            f"{FORMAT_VERSION}. Upgrade capsule-zoo."
        )


def model_sections(model: Spec | StrPath | None) -> Sections:
    """Return the sections for ``--model``, which may be a YAML file that describes one."""
    if isinstance(model, os.PathLike) or (
        isinstance(model, str) and model.lower().endswith((".yaml", ".yml"))
    ):
        return read_config(model)
    return sections_from({"model": model})


def merge(*layers: Sections, same_data: bool = False) -> Sections:
    """Lay sections over each other. Swapping a component drops the options of the one replaced.

    Another source likewise drops what described the first one's files, unless ``same_data`` says
    that it has only moved.
    """
    merged: Sections = {}
    for layer in layers:
        _drop_outdated_data(merged, layer.get("data", {}), same_data=same_data)
        for kind, given in layer.items():
            if "name" in given and "name" in merged.get(kind, {}):
                _drop_replaced(merged, kind, given["name"])
        for section, given in layer.items():
            merged[section] = merged.get(section, {}) | given
    return merged


def config_document(
    asked: Sections, components: Mapping[str, Component], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a config to save: every resolved option, and where each component comes from.

    ``asked`` tells the user's choices from defaults; ``settings`` holds a dataclass per section.
    """
    providers = {
        kind: {
            "name": component.name,
            "distribution": component.entry.provider,
            "version": component.entry.version,
            "default": "name" not in asked.get(kind, {}) or kind in asked.get(_IMPLIED, {}),
        }
        for kind, component in components.items()
    }
    return plain(
        {"format_version": FORMAT_VERSION}
        | {kind: component.section() for kind, component in components.items()}
        | {section: asdict(values) for section, values in settings.items()}
        | {"providers": providers}
        | {"versions": {name: metadata.version(name) for name in (registry.BUILT_IN, "torch")}}
    )


def _drop_replaced(merged: Sections, kind: str, name: object) -> None:
    implied = merged.get(_IMPLIED, {})
    implied.pop(kind, None)
    if _same_name(name, merged[kind]["name"]):
        return
    del merged[kind]
    if kind == "model" and _IMPLIED in merged and "train" in merged:
        notice(
            "The saved run's train, augment and preprocess options also apply to the new model. "
            "For that model's own recipe, leave out --config."
        )
    for chosen in _CHOOSES.get(kind, ()):
        if implied.pop(chosen, False):
            del merged[chosen]


def _drop_outdated_data(merged: Sections, given: Mapping[str, Any], *, same_data: bool) -> None:
    data = merged.get("data", {})
    before, now = data.get("source"), given.get("source")
    if given.get("split") not in (None, data.get("split")) and data.get("split") is not None:
        data.pop("buffer", None)
    # Files that are added after the config's own leave those to be read as they were.
    labels = list_paths(given.get("labels"))[: len(list_paths(data.get("labels"))) or None]
    if labels and "labels" in data and not (same_data or same_source(labels, data["labels"] or "")):
        for key in _OF_THE_LABELS:
            data.pop(key, None)
    if now is None or (before is not None and same_source(before, now)):
        return
    merged.pop("dataset", None)
    if before is None or same_data:
        return
    dropped = [key for key in _OF_THE_FILES if data.pop(key, None) is not None]
    kept = [f"{key} {data[key]}" for key in ("split", "drop_bands") if data.get(key) is not None]
    notice(
        f"The config was for {before}, not {now}."
        + (f" Dropped from it: {', '.join(dropped)}." if dropped else "")
        + (f" Kept unless overridden: {', '.join(kept)}." if kept else "")
    )


def same_source(first: StrPaths, second: StrPaths) -> bool:
    """Whether two values of ``--data`` are spellings of the same paths or name."""
    ours, theirs = ([user_path(p).resolve() for p in list_paths(each)] for each in (first, second))
    return ours == theirs


def _same_name(first: object, second: object) -> bool:
    """Whether two spellings can mean one component: a bare name matches a qualified one."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return first is second
    (provider, _, name), (other_provider, _, other) = (
        registry.canonical(spelling).rpartition(":") for spelling in (first, second)
    )
    return name == other and (provider == other_provider or "" in (provider, other_provider))


def _installed_name(kind: str, name: str, record: Mapping[str, Any]) -> str:
    provider, short = str(record.get("distribution")), registry.canonical(name)
    if ":" in name:
        return name
    with suppress(InputError):
        return registry.find(kind, f"{provider}:{name}").qualified_name
    if provider != registry.LOCAL:
        raise InputError(
            f"it needs the {kind} '{name}' from the distribution {provider} "
            f"{record.get('version')}, which does not provide it here. Install that plugin."
        )
    # A local class may since have become a plugin, but a built-in of its name is another class.
    namesakes = [entry for entry in registry.entries(kind).values() if entry.name == short]
    plugins = [entry for entry in namesakes if entry.provider != registry.BUILT_IN]
    if len(plugins) != 1:
        raise InputError(
            f"it needs the {kind} '{name}', which was defined in the program that made it. "
            f"First call capsule_zoo.register('{kind}', '{name}', TheClass), or install it as a "
            "plugin of that name."
        )
    notice(f"The {kind} '{name}' was a local class; using the one from {plugins[0].provider}.")
    return plugins[0].qualified_name
