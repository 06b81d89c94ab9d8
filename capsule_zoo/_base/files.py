"""Writing files, and the one rule for every output.

An existing file is replaced only under ``force``, and then only if capsule-zoo wrote it as the
same kind of output. A crash or a full disk never leaves half of a file.
"""

import json
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from capsule_zoo._base.errors import InputError

StrPath = str | os.PathLike[str]
StrPaths = StrPath | Sequence[StrPath]

WRITER = "capsule-zoo"
"""What an output names as its maker, where its format has room for that."""

_PARTIAL = re.compile(r"\.partial-([0-9a-f]{8})(\.\w+)?")
_HEAD_BYTES = 4096
# Long enough to outwait a process that only tries the lock, to see whether it is abandoned.
_LOCK_SECONDS = 0.3


@dataclass(frozen=True)
class Output:
    """A file that a command will write or remove, and how to tell an earlier one of its kind."""

    path: Path
    recognise: Callable[[Path], bool]

    def is_ours(self) -> bool:
        """Whether the file there is such an output, or is empty and so has nothing to lose."""
        if self.path.is_symlink() or not self.path.is_file():
            return False
        try:
            return self.path.stat().st_size == 0 or self.recognise(self.path)
        except Exception:  # Each format's library has errors of its own for a foreign file.
            return False


@dataclass
class Claim:
    """Outputs that this process holds, and the terms on which it may replace them."""

    outputs: dict[Path, Output]
    force: bool
    inputs: list[Path]
    refusal: str | None

    def add_inputs(self, names: Iterable[StrPath]) -> None:
        """Protect further inputs, which were known only once the data was opened."""
        self.inputs += map(user_path, names)
        self.check()

    def check(self, only: Path | None = None) -> None:
        """Apply the rule to all that is not yet written, and first what no ``force`` cures."""
        pending = [output for place, output in self.outputs.items() if only in (None, place)]
        existing = [output for output in pending if os.path.lexists(output.path)]
        if existing and self.refusal and not self.force:
            raise InputError(self.refusal)
        for output in existing:
            if cause := self._find_protection(output):
                raise InputError(
                    f"{output.path}: {cause}, so not even --force replaces it. Choose another "
                    "name, or move that file."
                )
        if existing and not self.force:
            name = existing[0].path
            raise InputError(f"{name}: exists already. Choose another name, or add --force.")

    def _find_protection(self, output: Output) -> str | None:
        path = output.path
        if path.exists() and any(file.exists() and path.samefile(file) for file in self.inputs):
            return "writing it would destroy the input"
        if path.is_symlink():
            return "is a link to another file"
        if not output.is_ours():
            return f"exists, and {WRITER} did not write it as such an output"
        return "is read-only" if is_read_only(path) else None


_claims: list[Claim] = []


@contextmanager
def claim_outputs(
    outputs: Sequence[Output],
    *,
    force: bool,
    inputs: Iterable[StrPath] = (),
    refusal: str | None = None,
) -> Iterator[Claim]:
    """Lock the outputs against other processes, and refuse those that may not be replaced.

    Within the block, ``atomic_path`` applies the rule again just before each one appears.

    Args:
        outputs: Every file that the command may write or remove.
        force: Whether earlier outputs may be replaced.
        inputs: The files that the command reads.
        refusal: What to say, if not the usual, when an output exists and ``force`` is off.
    """
    claim = Claim({}, force, [user_path(name) for name in inputs], refusal)
    for output in outputs:
        place = _locate(output.path)
        if str(place).casefold() in (str(other).casefold() for other in claim.outputs):
            raise InputError(f"{output.path}: two outputs would share this file. Rename one.")
        claim.outputs[place] = output
    with ExitStack() as stack:
        for folder in dict.fromkeys(output.path.parent for output in outputs):
            require_writable(folder)
            missing = [parent for parent in (folder, *folder.parents) if not parent.exists()]
            stack.callback(_remove_if_empty, missing)
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_files(folder)
        for output in outputs:
            token = f"{zlib.crc32(os.fsencode(output.path.name.casefold())):08x}"
            try:
                stack.enter_context(_lock(output.path.parent, token))
            except TimeoutError:
                message = "another process is writing this. Wait for it, or choose another name."
                raise InputError(f"{output.path}: {message}") from None
        claim.check()
        _claims.append(claim)
        stack.callback(_claims.remove, claim)
        yield claim


def begins_with(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test of whether a file's first bytes match a regular expression."""

    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL) is not None

    return test


def is_read_only(path: Path) -> bool:
    """Whether a file is write-protected. The mode counts even for root."""
    return not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK)


def list_paths(given: StrPaths | None) -> list[str]:
    """Return no path, one or several as a list."""
    paths = given if isinstance(given, list | tuple) else [given]
    return [str(path) for path in paths if path is not None]


def name_paths(given: StrPaths) -> str:
    """Return one path, or the first of several and their number."""
    first, *others = list_paths(given)
    return f"{first} and {len(others)} more" if others else first


def user_path(path: StrPath) -> Path:
    """Expand ``~``. Unlike ``Path.expanduser``, leave a name such as ``~cube.h5`` as it is."""
    if not isinstance(path, str | os.PathLike):
        advice = " Write it with capsule_zoo.save first." * hasattr(path, "state_dict")
        raise InputError(f"A path is needed in place of this {type(path).__name__}.{advice}")
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and move it onto ``path`` on success.

    On any failure the temporary file is removed and ``path`` stays as it was.
    """
    path, token = Path(path), secrets.token_hex(4)
    temporary = path.with_name(f".partial-{token}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock(path.parent, token):
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            place = _locate(path)
            for claim in _claims:
                claim.check(only=place)
            temporary.replace(path)
            for claim in _claims:
                claim.outputs.pop(place, None)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically. Bytes of a file name that are no UTF-8 become escapes."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: StrPath, document: object) -> None:
    """Write strict JSON atomically. An undefined figure must be ``None``, not NaN."""
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def require_writable(folder: StrPath) -> None:
    """Fail now, and create nothing, if files could not be written in ``folder`` later."""
    folder = Path(folder)
    try:
        existing = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise _cannot_write(folder, error) from error


def _remove_abandoned_files(folder: Path) -> None:
    """Remove the temporary files in ``folder`` whose process was killed, and so holds no lock."""
    for path in folder.glob(".partial-*"):
        if match := _PARTIAL.fullmatch(path.name):
            with suppress(OSError), _lock(folder, match[1], 0) as is_held:
                if is_held and path.suffix != ".lock":
                    path.unlink()


def _locate(path: Path) -> Path:
    return path.parent.resolve() / path.name


@contextmanager
def _lock(folder: Path, token: str, seconds: float = _LOCK_SECONDS) -> Iterator[bool]:
    """Hold a lock file, or raise TimeoutError. Yields False on a file system without locks."""
    from filelock import FileLock

    path = folder / f".partial-{token}.lock"
    lock = FileLock(path, timeout=seconds)
    try:
        lock.acquire()
    except TimeoutError:
        raise
    except (NotImplementedError, OSError):
        pass
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def _remove_if_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path}: cannot be written ({error.strerror or error}). "
        "Free some space or choose a place that you may write to."
    )
