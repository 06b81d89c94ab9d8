"""How long jobs tell their caller where they are."""

from typing import Protocol


class Progress(Protocol):
    """Called as a stage advances. ``total`` is None when its length is unknown."""

    def __call__(self, stage: str, done: int, total: int | None, note: str = "") -> None: ...


def silent(stage: str, done: int, total: int | None, note: str = "") -> None:
    """Report nothing."""
