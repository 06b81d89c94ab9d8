"""Reading components' docstrings, from a class or from source that must not be imported."""

import ast
import importlib.machinery
import importlib.util
import inspect
import re
import textwrap
from pathlib import Path

_ARGS = re.compile(r"^Args:\n((?:(?:[ \t]+.*)?(?:\n|$))*)", re.MULTILINE)
_MOST_REEXPORTS = 5


def first_line(docstring: str | None) -> str:
    """Return a docstring's summary line."""
    return (docstring or "").strip().partition("\n")[0]


def description(cls: type) -> str:
    """Return a class's docstring without its ``Args:`` section."""
    return _ARGS.sub("", inspect.cleandoc(cls.__doc__ or "")).strip()


def argument_help(cls: type) -> dict[str, str]:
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
    try:
        for _ in range(_MOST_REEXPORTS):
            spec = _find_spec(module)
            if spec is None or spec.origin is None:
                break
            body = ast.parse(Path(spec.origin).read_bytes()).body
            for node in body:
                if isinstance(node, ast.ClassDef) and node.name == attribute:
                    return first_line(ast.get_docstring(node))
            origin = _imported_from(body, attribute)
            if origin is None:
                break
            module, attribute = importlib.util.resolve_name(origin[0], spec.parent), origin[1]
    except (OSError, SyntaxError, ValueError, ImportError, KeyError):
        pass  # A broken plugin is still listed; loading it is what reports the fault.
    return ""


def _imported_from(body: list[ast.stmt], attribute: str) -> tuple[str, str] | None:
    for node in body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == attribute:
                    return "." * node.level + (node.module or ""), alias.name
    return None


def _find_spec(module: str) -> importlib.machinery.ModuleSpec | None:
    # importlib.util.find_spec would import the parent packages of a dotted name.
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        places = list(spec.submodule_search_locations)
        spec = importlib.machinery.PathFinder.find_spec(f"{spec.name}.{part}", places)
    return spec
