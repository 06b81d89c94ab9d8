"""Holding Ctrl-C and SIGTERM back until the training step in hand is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. ``exit_code`` is the shell's for that signal."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


@dataclass
class Pending:
    """The number of the signal that has arrived, or 0."""

    number: int = 0


@contextmanager
def deferred_signals() -> Iterator[Pending]:
    """Note the first signal and carry on. A second Ctrl-C stops at once."""
    pending = Pending()
    if threading.current_thread() is not threading.main_thread():
        yield pending
        return

    def note(number: int, frame: object) -> None:
        if pending.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        pending.number = number

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield pending
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def stop_on_termination() -> Iterator[None]:
    """Turn SIGTERM into ``Interrupted``, so that temporary files are removed as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, frame: object) -> None:
        raise Interrupted(number, "Terminated.")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
