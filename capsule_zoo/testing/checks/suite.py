"""How checks are written, and how they give their verdicts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from capsule_zoo.registry.components import Component

Status = Literal["passed", "failed", "warning", "skipped"]


@dataclass
class Suite:
    """Each ``check_*`` method is a check. They run in order, with gradients off."""

    component: Component
    data: Path | None
    scratch: Path

    def list_checks(self) -> dict[str, Callable[[], None]]:
        """Return the checks by name. A subclass leaves one out by setting it to None."""
        return {
            name.removeprefix("check_").replace("_", "-"): getattr(self, name)
            for owner in reversed(type(self).__mro__)
            for name in vars(owner)
            if name.startswith("check_") and getattr(self, name)
        }


class Finding(Exception):
    """Ends a check with a verdict. A "warning" names a use that will not work."""

    def __init__(self, message: str, status: Status = "failed") -> None:
        super().__init__(message)
        self.status = status


def require(holds: object, otherwise: str, status: Status = "failed") -> None:
    """End the running check unless ``holds`` is true."""
    if not holds:
        raise Finding(otherwise, status)


@contextmanager
def attempt(otherwise: str, status: Status = "failed") -> Iterator[None]:
    """Turn any failure inside the block into a verdict that starts with ``otherwise``."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Finding) and error.status != "failed":
            raise
        raise Finding(otherwise, status) from error
