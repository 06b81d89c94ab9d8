"""A digest of the code behind a run's components, so that an edited plugin is noticed."""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from capsule_zoo import registry

_INSTALLED = {"site-packages", "dist-packages"}
_NOT_CODE = ("__doc__", "__firstlineno__", "__module__")


def digest_code(providers: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return a digest for each component that a config's ``providers`` list.

    It covers the class, the user's functions and constants that this refers to, and, for an
    installed plugin, all Python files of its package.
    """
    digests = {}
    for kind, provider in providers.items():
        entry = registry.find(kind, f"{provider['distribution']}:{provider['name']}")
        cls = entry.load()
        package = cls.__module__.partition(".")[0]
        digest = hashlib.sha256(ascii(list(_describe(cls, package, set()))).encode())
        if entry.provider not in (registry.BUILT_IN, registry.LOCAL):
            for path in _source_files(package):
                digest.update(path.read_bytes())
        digests[f"{kind} '{entry.name}'"] = digest.hexdigest()[:16]
    return digests


def _source_files(package: str) -> list[Path]:
    module: Any = sys.modules.get(package)
    if hasattr(module, "__path__"):
        return sorted(path for folder in module.__path__ for path in Path(folder).rglob("*.py"))
    file = Path(getattr(module, "__file__", None) or "")
    return [file] if file.is_file() else []


def _describe(item: Any, package: str, seen: set[int]) -> Iterator[object]:
    """Yield what decides how ``item`` behaves. Lists and dictionaries may be caches, and do not."""
    if isinstance(item, str | bytes | int | float | None):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _describe(part, package, seen)
    elif isinstance(item, CodeType):
        yield from _describe((item.co_code, item.co_names, item.co_consts), package, seen)
    elif id(item) not in seen:
        seen.add(id(item))
        yield from _describe(_parts(item, package), package, seen)


def _parts(item: Any, package: str) -> tuple[Any, ...]:
    if isinstance(item, property):
        return (item.fget,)
    if isinstance(item, staticmethod | classmethod):
        return (item.__func__,)
    if inspect.ismodule(item) and not _is_library(item.__name__, package):
        return tuple(pair for pair in vars(item).items() if not pair[0].startswith("__"))
    if inspect.isclass(item) and not _is_library(item.__module__, package):
        return item.__bases__, *(pair for pair in vars(item).items() if pair[0] not in _NOT_CODE)
    function = inspect.unwrap(item) if inspect.isfunction(item) else item
    if not inspect.isfunction(function) or _is_library(function.__module__, package):
        return (getattr(item, "__qualname__", None),) if callable(item) else ()
    used = tuple(function.__globals__.get(name) for name in _names(function.__code__))
    enclosed = tuple(inspect.getclosurevars(function).nonlocals.values())
    keywords = tuple((function.__kwdefaults__ or {}).items())
    return function.__code__, function.__defaults__, keywords, enclosed, used


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str | None, package: str) -> bool:
    top = (module or "builtins").partition(".")[0]
    if top == package:
        return False
    file = getattr(sys.modules.get(top), "__file__", None)
    if top == "capsule_zoo" or top in sys.stdlib_module_names or file is None:
        return True
    return not _INSTALLED.isdisjoint(Path(file).parts)
