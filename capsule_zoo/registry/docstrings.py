"""Reading components' docstrings, from a class or from source that must not be imported."""

import ast
import functools
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_ARGS = re.compile(r"^Args:\n((?:(?:[ \t]+.*)?(?:\n|$))*)", re.MULTILINE)


def first_line(docstring: str | None) -> str:
    """Return a docstring's summary line."""
    return (docstring or "").strip().partition("\n")[0]


def description(cls: type) -> str:
    """Return a class's docstring without its ``Args:`` section."""
    return _ARGS.sub("", inspect.cleandoc(cls.__doc__ or "")).strip()


@functools.lru_cache
def argument_help(cls: type) -> Mapping[str, str]:
    """Return the entries of the ``Args:`` sections of a class, its constructor and its bases."""
    found: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        for docstring in (owner.__doc__, vars(owner).get("__init__", cls).__doc__):
            for section in _ARGS.findall(inspect.cleandoc(docstring or "")):
                for item in re.split(r"\n(?=\w)", textwrap.dedent(section)):
                    name, _, text = item.partition(":")
                    found[name.partition("(")[0].strip()] = " ".join(text.split())
    return found


def summary_from_source(module: str, attribute: str) -> str:
    """Return the summary of a class by parsing its module, or "" if that cannot be done."""
    with suppress(Exception):  # A broken plugin is still listed; loading it reports the fault.
        # Given a dotted name, find_spec would import the parent packages.
        top, *rest = module.split(".")
        spec: Any = importlib.util.find_spec(top)
        for part in rest:
            spec = PathFinder.find_spec(f"{spec.name}.{part}", [*spec.submodule_search_locations])
        for node in reversed(ast.parse(Path(spec.origin).read_bytes()).body):
            if isinstance(node, ast.ClassDef) and node.name == attribute:
                return first_line(ast.get_docstring(node))
            if isinstance(node, ast.ImportFrom):
                origin = "." * node.level + (node.module or "")
                for alias in node.names:
                    if (alias.asname or alias.name) == attribute:
                        origin = importlib.util.resolve_name(origin, spec.parent)
                        return summary_from_source(origin, alias.name)
    return ""
