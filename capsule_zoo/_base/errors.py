"""How the library speaks to its user: one error type, and notices."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("capsule_zoo")


class InputError(ValueError):
    """Something that the user can put right. The message names what, why, and the next step.

    The command line prints it without a traceback and exits with status 2.
    """


class TooSmallError(InputError):
    """A layer's kernel is larger than what reaches it. The model builder adds a size that fits."""


class RunError(RuntimeError):
    """A run that had to stop, and kept what it could. The command line exits with status 1."""


def notice(message: str) -> None:
    """Tell the user of an assumption or a fallback, through the ``capsule_zoo`` logger."""
    # A file's name may hold bytes that are no UTF-8, which a log cannot write.
    logger.warning("%s", message.encode("utf-8", "backslashreplace").decode())


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Drop a notice that has been given before within the block."""
    first: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return first.setdefault(record.getMessage(), record) is record

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def without_notices(pattern: str = "") -> Iterator[None]:
    """Drop the notices within the block, or those in which ``pattern`` is found."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not re.search(pattern, record.getMessage())

    logger.filters.insert(0, is_wanted)  # First, so that a dropped notice is not counted as given.
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def choices(given: str, valid: Iterable[str]) -> str:
    """Return the end of an error message: the nearest of the valid names, then all of them."""
    names = sorted(valid)
    if not names:
        return "There are none."
    nearest = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Choose from: {', '.join(names)}."
