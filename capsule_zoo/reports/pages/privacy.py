"""Keeping this machine's folders off pages that are passed on."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

_SEPARATOR = r"[/\\]" if os.name == "nt" else "/"
_ROOT = re.compile(rf"(?<![\w.~/)\]%<-])(?:[A-Za-z]:)?{_SEPARATOR}(?=[^\s/])")
_FOLDERS = re.compile(rf"(?:[^\s,/]+{_SEPARATOR}(?=[^\s,]))*")


def hide_folders(value: Any) -> Any:
    """Return a copy of a document in which each absolute path is cut down to its last name."""
    if isinstance(value, Mapping):
        return {
            key: _hide_in_command(inner) if key == "command" else hide_folders(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [hide_folders(inner) for inner in value]
    return _hide_in_text(value) if isinstance(value, str) else value


def _hide_in_command(command: str) -> str:
    return shlex.join(_hide_in_text(word) for word in shlex.split(command))


def _hide_in_text(text: str) -> str:
    root = _ROOT.search(text)
    if root is None:
        return text
    # Only the disk can say whether a space or a comma belongs to a folder's name.
    end = root.end()
    for separator in re.finditer(rf"{_SEPARATOR}(?=.)", text):
        if separator.end() > end and os.path.isdir(text[root.start() : separator.end()]):  # noqa: PTH112
            end = separator.end()
    return text[: root.start()] + _hide_in_text(_FOLDERS.sub("", text[end:], count=1))
