"""Describing components for ``list`` and ``info``."""

import math
from typing import Any

from capsule_zoo import registry
from capsule_zoo.registry.docstrings import description
from capsule_zoo.registry.options import REQUIRED, describe, options_of


def list_catalogue(kind: str | None = None) -> dict[str, list[dict[str, Any]]]:
    """Return the components of one kind or all, without importing any."""
    kinds = registry.KINDS if kind is None else (registry.require_kind(kind),)
    return {
        each: [
            {"name": name, "provider": entry.provider, "summary": entry.summary()}
            for name, entry in registry.entries(each).items()
        ]
        for each in kinds
    }


def describe_component(kind: str, name: str) -> dict[str, Any]:
    """Return a component's origin, description, declarations and options."""
    entry = registry.find(kind, name)
    cls = entry.load()
    return {
        "kind": entry.kind,
        "name": entry.name,
        "provider": entry.provider,
        "version": entry.version,
        "description": description(cls),
        "declares": _declarations(entry.kind, cls),
        "options": option_rows(cls),
    }


def option_rows(cls: type) -> list[dict[str, Any]]:
    """Return the name, allowed values, default and help of each option of a class."""
    return [
        {
            "name": option.name,
            "type": describe(option.annotation),
            "default": "required" if option.default is REQUIRED else _shown(option.default),
            "help": option.help,
        }
        for option in options_of(cls).values()
    ]


def _shown(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_shown(item) for item in value]
    is_json = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if value is None or is_json else repr(value)


def _declarations(kind: str, cls: Any) -> dict[str, Any]:
    if kind == "routing":
        from capsule_zoo.layers.routed import has_fast_path

        declared = {"squash": cls.default_squash, "loss": cls.default_loss}
        return declared | {"competition": cls.competition, "fused kernels": has_fast_path(cls)}
    if kind == "squash":
        return {"lengths below 1": cls.bounded}
    return dict(cls.defaults) if kind == "model" else {}
