"""Names to classes, lazily, over entry points. Nothing is imported until it is asked for."""

import functools
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo.registry.docstrings import first_line, summary_from_source

SLOTS = ("frontend", "routing", "squash", "decoder", "loss")
"""The kinds of component that a model is assembled from."""
KINDS = (*SLOTS, "model", "dataset", "reader", "refiner")
BUILT_IN = "capsule-zoo"
LOCAL = "local"
"""The provider of classes that come from the running program and not from a distribution."""


@dataclass(frozen=True)
class Entry:
    """A component that can be loaded, and where it comes from."""

    kind: str
    name: str
    provider: str
    version: str | None
    target: metadata.EntryPoint | type

    @property
    def qualified_name(self) -> str:
        """The name that tells this entry from another provider's of the same name."""
        return f"{self.provider}:{self.name}"

    def summary(self) -> str:
        """Return the first line of the docstring, without importing the plugin."""
        if isinstance(self.target, type):
            return first_line(self.target.__doc__)
        return summary_from_source(self.target.module, self.target.attr or "")

    def load(self) -> type[Any]:
        """Import the class. A plugin that is broken raises here, and nowhere else."""
        if isinstance(self.target, type):
            return self.target
        who = f"The {self.kind} '{self.name}' from {self.provider} ({self.target.value})"
        try:
            loaded = self.target.load()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{who} failed to import: {type(error).__name__}: {error}. "
                f"Repair or reinstall {self.provider}; other components are not affected."
            ) from error
        _require_subclass(self.kind, loaded, who)
        return loaded


_registered: dict[tuple[str, str], Entry] = {}
# Classes that were passed without a name, so that this process can load runs that used them.
_unlisted: dict[tuple[str, str], Entry] = {}


def canonical(name: str) -> str:
    """Names match in any letter case, with ``_`` for ``-``."""
    return name.strip().lower().replace("_", "-")


def require_kind(kind: str) -> str:
    """Return the canonical spelling of a kind of component."""
    if canonical(kind) not in KINDS:
        raise InputError(f"Unknown kind of component '{kind}'. {choices(kind, KINDS)}")
    return canonical(kind)


def entries(kind: str) -> dict[str, Entry]:
    """Return a kind's entries by the shortest name that is unambiguous, sorted."""
    kind = require_kind(kind)
    found = [*_installed(kind), *(e for e in _registered.values() if e.kind == kind)]
    uses = Counter(entry.name for entry in found)
    named = {(e.name if uses[e.name] == 1 else e.qualified_name): e for e in found}
    return dict(sorted(named.items()))


def list_components(kind: str) -> list[str]:
    """Return the sorted names of one kind of component, importing none of them."""
    return list(entries(kind))


def find(kind: str, name: str, *, prefer: tuple[str, ...] = ()) -> Entry:
    """Return the entry called ``name`` or ``distribution:name``.

    ``prefer`` settles a clash of names. It is for the defaults that a component declares, which
    mean its own distribution's component whatever else is installed.
    """
    known = entries(kind)
    provider, _, short = canonical(name).rpartition(":")
    matches = [e for e in known.values() if e.name == short and provider in ("", e.provider)]
    if not matches:
        if provider == LOCAL and (kind, short) in _unlisted:
            return _unlisted[kind, short]
        raise InputError(f"Unknown {kind} '{name}'. {choices(canonical(name), known)}")
    preferred = [entry for provider in prefer for entry in matches if entry.provider == provider]
    if preferred or len(matches) == 1:
        return (preferred or matches)[0]
    names = " or ".join(entry.qualified_name for entry in matches)
    raise InputError(f"{len(matches)} plugins provide the {kind} '{short}'. Name one: {names}.")


def load_component(kind: str, name: str) -> type[Any]:
    """Import and return the class called ``name``."""
    return find(kind, name).load()


def entry_for_class(kind: str, cls: type) -> Entry:
    """Return the entry that provides ``cls``, or an unlisted one named after the class."""
    path = f"{cls.__module__}:{cls.__qualname__}"
    for entry in entries(kind).values():
        if entry.target is cls or getattr(entry.target, "value", None) == path:
            return entry
    _require_subclass(kind, cls, cls.__name__)
    entry = Entry(kind, canonical(cls.__name__), LOCAL, None, cls)
    _unlisted[kind, entry.name] = entry
    return entry


def register(kind: str, name: str, cls: type | None = None) -> Any:
    """Add a class to the registry for this process; without ``cls``, return a decorator.

    Registering a name again replaces the class, as running a notebook cell again should.
    """
    kind, name = require_kind(kind), canonical(name)
    if not name or ":" in name:
        raise InputError(f"'{name}' cannot name a {kind}. Use letters, digits and hyphens.")
    if cls is None:
        return functools.partial(register, kind, name)
    _require_subclass(kind, cls, repr(cls))
    _registered[kind, name] = Entry(kind, name, LOCAL, None, cls)
    return cls


@functools.cache
def default_name(role: str) -> str:
    """Return the built-in that fills a role, such as "squash", where the user names none."""
    for point in metadata.distribution(BUILT_IN).entry_points.select(group="capsule_zoo.defaults"):
        return point.load()[role]
    raise InputError(f"The installed entry points are out of date. Reinstall {BUILT_IN}.")


@functools.cache
def _installed(kind: str) -> tuple[Entry, ...]:
    found = []
    for point in metadata.entry_points(group=f"capsule_zoo.{kind}"):
        assert point.dist is not None
        provider, version = canonical(point.dist.name), point.dist.version
        found.append(Entry(kind, canonical(point.name), provider, version, point))
    return tuple(found)


def _require_subclass(kind: str, candidate: object, who: str) -> None:
    # The base classes belong to higher layers, so they are known here by name only.
    name, bases = kind.capitalize(), getattr(candidate, "__mro__", ())
    if not any(b.__name__ == name and b.__module__.startswith("capsule_zoo.") for b in bases):
        raise InputError(f"{who} is not a {kind}. Derive it from capsule_zoo.{name}.")
