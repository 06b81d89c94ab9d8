"""Reading and writing configs as YAML 1.2."""

import io
import os
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, write_text

MOST_BYTES = 1 << 20
MOST_VALUES = 100_000

# Besides its own errors, the loader lets through those of the values that it builds.
_UNREADABLE = (YAMLError, RecursionError, ValueError, TypeError, LookupError, AssertionError)


class _Constructor(SafeConstructor):
    """Keeps names such as 2024-05-01 and 007 as text: an option's own type converts them."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            spelling = option_key(key.value)
            if spelling in seen:
                problem = f"'{key.value}' is given twice"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(spelling)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> int | str:
        text = self.construct_scalar(node)
        return int(text) if re.fullmatch(r"[+-]?(0|[1-9]\d*)", text) else text


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_decimal)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_scalar)


def option_key(key: object) -> str:
    """Options match in any letter case, with ``-`` or a space for ``_``."""
    return re.sub(r"[- ]", "_", str(key).strip().lower())


def parse_value(text: str) -> Any:
    """Read one value typed on the command line; what is not YAML stays text."""
    try:
        return _load(text)
    except _UNREADABLE:
        return text


def read_mapping(path: StrPath) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save the config as UTF-8.") from error
    if len(text) > MOST_BYTES:
        raise InputError(f"{path}: over 1 MB, so it is no config. Pass a run's config.yaml.")
    lines = [line.rstrip(" \t\xa0") for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if line.lstrip(" ").startswith(("\t", "\xa0")):
            raise InputError(
                f"{path}, line {number}: is indented with a tab or a no-break space, which YAML "
                "does not allow. Indent with ordinary spaces."
            )
    try:
        document = _load("\n".join(lines))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML there.") from error
    except _UNREADABLE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not usable as YAML ({cause}). Pass a config file.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path}: holds no 'name: value' lines. See a run's config.yaml.")
    return document


def format_yaml(document: Mapping[str, Any]) -> str:
    """Return a mapping as YAML, in the order given."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = MOST_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(plain(document), text)
    return text.getvalue()


def write_yaml(path: StrPath, document: Mapping[str, Any]) -> None:
    """Write a mapping in the order given."""
    write_text(path, format_yaml(document))


def plain(value: Any) -> Any:
    """Return a copy made of dicts, lists and scalars. Aliases that multiply it are refused."""
    budget = MOST_VALUES

    def copy(item: Any) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise InputError(f"it expands to more than {MOST_VALUES:,} values")
        if isinstance(item, Enum):
            return item.name
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if type(item).__module__ == "numpy":
            item = item.tolist()
        if isinstance(item, Mapping):
            return {str(key): copy(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner) for inner in item]
        if item is None or isinstance(item, str | int | float):
            return item
        raise InputError(f"{item!r} cannot be saved in a config. Use text, numbers and lists.")

    return copy(value)


def _load(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return plain(yaml.load(text))
