"""Options: a class's keyword-only constructor arguments, and typed values for them."""

import inspect
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, EnumType
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, TypeVar

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.numbers import decimal_mark
from capsule_zoo._base.yamlfiles import option_key as option_key
from capsule_zoo._base.yamlfiles import parse_value, plain
from capsule_zoo.registry import canonical
from capsule_zoo.registry.docstrings import argument_help

REQUIRED: Any = inspect.Parameter.empty

_T = TypeVar("_T")
_UNFIT = (TypeError, ValueError, KeyError, OverflowError)
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Option(NamedTuple):
    """One keyword-only argument of a constructor."""

    name: str
    annotation: Any
    default: Any
    help: str


def options_of(cls: type) -> dict[str, Option]:
    """Return a class's options, with those of its bases if it forwards ``**kwargs`` to them."""
    helps = argument_help(cls)
    found: dict[str, Option] = {}
    for owner in cls.__mro__:
        constructor = vars(owner).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.name not in found:
                name, annotation = parameter.name, _annotation(parameter, constructor)
                found[name] = Option(name, annotation, parameter.default, helps.get(name, ""))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def resolve_options(cls: type, section: str, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every option of ``cls``: its default, or the last layer's, converted."""
    known = {option_key(name): option for name, option in options_of(cls).items()}
    values = {option.name: option.default for option in known.values()}
    for layer in layers:
        for key, value in layer.items():
            if option_key(key) not in known:
                valid = choices(option_key(key), values)
                raise InputError(f"Unknown option '{section}.{key}' for {cls.__name__}. {valid}")
            name, annotation, default, _ = known[option_key(key)]
            # A default need not fit its annotation, and its saved copy must read back as itself.
            values[name] = default
            if not _is_saved_copy(value, default):
                values[name] = convert_option(value, annotation, f"{section}.{key}")
    for name, value in values.items():
        if value is REQUIRED:
            raise InputError(f"{section}.{name} has no default. Give it with --set.")
    return values


def settings_from(cls: type[_T], section: str, *layers: Mapping[str, Any]) -> _T:
    """Build a settings dataclass from layers of options."""
    return cls(**resolve_options(cls, section, *layers))


def convert_option(value: Any, annotation: Any, name: str) -> Any:
    """Return ``value``, which may be text as typed, as the annotated type."""
    try:
        return _convert(value, annotation)
    except _UNFIT:
        allowed = describe(annotation)
        raise InputError(f"{name} must be {allowed}, but got {value!r:.200}.") from None


def describe(annotation: Any) -> str:
    """Say in words which values an annotation allows."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if named := _name_choices(annotation):
        return "one of " + ", ".join(named)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(describe, arguments))
    if origin in (tuple, list, Sequence) and arguments:
        count = f" of {len(arguments)}" if _has_fixed_length(annotation) else ""
        return f"a list{count} (each {describe(arguments[0])})"
    if origin in (dict, Mapping):
        return "a mapping"
    return "none" if annotation is type(None) else _NOUNS.get(annotation, "any value")


def _is_saved_copy(value: Any, default: Any) -> bool:
    with suppress(InputError):
        return repr(value) == repr(plain(default))
    return False


def _annotation(parameter: inspect.Parameter, constructor: types.FunctionType) -> Any:
    if parameter.annotation is not parameter.empty:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        with suppress(NameError):  # It names something imported only for type checkers.
            return typing.get_type_hints(holder, constructor.__globals__)["value"]
    kind = type(parameter.default)
    if kind is int:
        return int | float  # Whoever writes temperature=1 does not mean to forbid 0.5.
    return kind if kind in (*_NOUNS, tuple) or issubclass(kind, Enum | PurePath) else Any


def _name_choices(annotation: Any) -> dict[str, Any]:
    """Return the values of an Enum or a Literal by name, and none for any other annotation."""
    if typing.get_origin(annotation) is Literal:
        return {str(choice): choice for choice in typing.get_args(annotation)}
    return dict(annotation.__members__) if isinstance(annotation, EnumType) else {}


def _has_fixed_length(annotation: Any) -> bool:
    return typing.get_origin(annotation) is tuple and ... not in typing.get_args(annotation)


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if origin in (types.UnionType, typing.Union):
        return _convert_union(value, arguments)
    if named := _name_choices(annotation):
        spellings = [(s, c) for name, c in named.items() for s in (getattr(c, "value", c), c, name)]
        return {canonical(str(text)): choice for text, choice in spellings}[canonical(str(value))]
    if isinstance(annotation, type) and issubclass(annotation, PurePath):
        return annotation(_convert(value, str))
    if (origin or annotation) in (tuple, list, Sequence):
        return _convert_sequence(value, annotation)
    if annotation is bool:
        return (dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False))[canonical(str(value))]
    if annotation in (int, float):
        return _convert_number(value, annotation)
    if annotation is str:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real | os.PathLike):
            raise TypeError(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    value = parse_value(value) if isinstance(value, str) else value
    if origin in (dict, Mapping) and not isinstance(value, Mapping):
        raise TypeError(value)
    return value


def _convert_union(value: Any, members: tuple[Any, ...]) -> Any:
    is_none = value is None or (isinstance(value, str) and value.lower() in ("none", "null", ""))
    if is_none and type(None) in members:
        return None
    if isinstance(value, str | os.PathLike) and {str, tuple[str, ...]} <= set(members):
        return str(value)  # A file's name may hold a comma.
    # Text converts from almost anything, so it is tried last.
    for member in sorted(members, key=lambda member: member is str):
        if member is not type(None):
            with suppress(*_UNFIT):
                return _convert(value, member)
    raise TypeError(value)


def _convert_sequence(value: Any, annotation: Any) -> Sequence[Any]:
    value = _parse_list(value.strip()) if isinstance(value, str) else value
    if value is None or isinstance(value, str | Mapping):
        raise TypeError(value)
    items = list(value) if isinstance(value, Sequence) else [value]
    kinds = typing.get_args(annotation) or (Any,)
    if not _has_fixed_length(annotation):
        kinds = kinds[:1] * len(items)
    converted = [_convert(item, kind) for item, kind in zip(items, kinds, strict=True)]
    return converted if (typing.get_origin(annotation) or annotation) is list else tuple(converted)


def _parse_list(text: str) -> Any:
    if text.startswith(("(", "[(")):
        text = text.replace("(", "[").replace(")", "]")
    if ";" in text and not text.startswith("["):  # Its commas may be decimal marks.
        return [item.strip() for item in text.split(";") if item]
    return parse_value(text if text.startswith("[") else f"[{text}]")


def _convert_number(value: Any, kind: type) -> int | float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(value)
    if isinstance(value, str):
        text = value.strip()
        text = text.replace(",", ".") if decimal_mark(text) == "," else text
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    if math.isnan(value) or (kind is int and value != int(value)):
        raise ValueError(value)
    return kind(value)
