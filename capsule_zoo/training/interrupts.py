"""Ctrl-C and SIGTERM: held back until a step is whole, and answered with how to go on."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. ``exit_code`` is the shell's for that signal."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


@contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yield a reader of the signal that has come, or 0. A second Ctrl-C stops at once."""
    arrived = [0]

    def note(number: int, frame: object) -> None:
        if arrived[-1] == number == signal.SIGINT:
            raise KeyboardInterrupt
        arrived.append(number)

    with _handle_signals(note, signal.SIGINT, signal.SIGTERM):
        yield lambda: arrived[-1]


def stop_on_termination() -> AbstractContextManager[None]:
    """Turn SIGTERM into ``Interrupted``, so that temporary files are removed as on Ctrl-C."""

    def stop(number: int, frame: object) -> None:
        raise Interrupted(number, "Terminated.")

    return _handle_signals(stop, signal.SIGTERM)


@contextmanager
def advise_on_stop(advice: str) -> Iterator[None]:
    """Add the advice to an interruption, and to the error of a device or a lost process."""
    try:
        yield
    except KeyboardInterrupt as stop:
        number = stop.exit_code - 128 if isinstance(stop, Interrupted) else signal.SIGINT
        raise Interrupted(number, f"{str(stop) or 'Interrupted.'} {advice}") from None
    except RuntimeError as error:
        error.add_note(advice)
        raise


@contextmanager
def _handle_signals(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, handler)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield
