"""A component as chosen: its class, and a checked value for each of its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError
from capsule_zoo.registry.options import option_key, options_of, resolve_options


@dataclass(frozen=True)
class Component:
    """A class from the registry with its options, ready to be built any number of times."""

    entry: registry.Entry
    cls: type[Any]
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Its name in the registry."""
        return self.entry.name

    def build(self, *arguments: Any) -> Any:
        """Call the constructor. A ``ValueError`` from it is taken as a refusal of the options."""
        try:
            return self.cls(*arguments, **self.options)
        except InputError:
            raise
        except ValueError as error:
            kind, cause = self.entry.kind, str(error).rstrip(".")
            next_step = f"See: capsule-zoo info {kind} {self.name}"
            raise InputError(f"The {kind} '{self.name}': {cause}. {next_step}") from error

    def section(self) -> dict[str, Any]:
        """Return the config section. A default that YAML cannot hold, like a class, is left out."""
        defaults = {name: option.default for name, option in options_of(self.cls).items()}
        storable = (str, int, float, tuple, list, dict, type(None))
        return {"name": self.name} | {
            name: value
            for name, value in self.options.items()
            if isinstance(value, storable) or value is not defaults[name]
        }


Spec: TypeAlias = str | Mapping[str, Any] | type | Component
"""A name, ``{"name": ..., option: value}``, or a class."""


def as_section(kind: str, spec: Spec | None) -> dict[str, Any]:
    """Return any way of naming a component as a mapping, with or without a ``name``."""
    if spec is None:
        return {}
    if isinstance(spec, Component):
        return {"name": spec.cls, **spec.options}
    if isinstance(spec, Mapping):
        return {option_key(key): value for key, value in spec.items()}
    if isinstance(spec, str | type):
        return {"name": spec}
    raise InputError(
        f"A {kind} is a name, a mapping with 'name', or a class such as capsule-zoo new-plugin "
        f"writes, but got {spec!r:.200}."
    )


def resolve(
    kind: str,
    spec: Spec | None,
    *,
    default: Spec | None = None,
    prefer: str = registry.BUILT_IN,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    data_kind: str | None = None,
) -> Component:
    """Find a component and check its options.

    Args:
        spec: What the user asked for. Without a name, its options apply to ``default``.
        default: What to use if ``spec`` names nothing.
        prefer: The distribution that declared ``default``, should two provide that name.
        presets: Options by component name, applied before the user's.
        data_kind: What the data is. The class's ``<data_kind>_options`` come before the presets.
    """
    if isinstance(spec, Component):
        return spec
    given, fallback = as_section(kind, spec), as_section(kind, default)
    name = given.pop("name", None)
    preferred = (prefer, registry.BUILT_IN) if name is None else ()
    if name is None:
        name = fallback.pop("name", None)
        given = fallback | given
    if isinstance(name, type):
        entry = registry.entry_for_class(kind, name)
    elif name is None:
        names = ", ".join(registry.list_components(kind))
        raise InputError(f"Options were given for a {kind}, but none is named. Name one: {names}.")
    else:
        entry = registry.find(kind, str(name), prefer=preferred)
    cls = entry.load()
    # Presets are written for the declaring distribution's components and the built-in ones.
    known = entry.provider in (prefer, registry.BUILT_IN)
    preset = (presets or {}).get(entry.name, {}) if known else {}
    for_data = getattr(cls, f"{data_kind}_options", {})
    return Component(entry, cls, resolve_options(cls, kind, for_data, preset, given))
