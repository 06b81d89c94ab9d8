"""The checks of a file reader."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.registry.components import Component
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.testing.checks.modules import attempt
from capsule_zoo.testing.results import Checks, NotApplicable, require

_HEAD_BYTES = 4096
_FOREIGN = {
    "empty.unknown": b"",
    "notes.unknown": b"Shopping list: tea, milk.\n",
    "noise.unknown": hashlib.shake_128(b"noise").digest(_HEAD_BYTES),
}


def checks(reader: Component, sample: Path | None = None) -> Checks:
    if sample is not None and not sample.is_file():
        raise InputError(f"{sample}: no such file. Give a small file in the reader's format.")
    subject = _Reader(reader, sample)
    return {
        "builds": subject.builds,
        "foreign-files": subject.foreign_files,
        "reads": subject.reads,
        "windows": subject.windows,
        "truncated-file": subject.truncated_file,
    }


class _Reader:
    def __init__(self, reader: Component, sample: Path | None) -> None:
        self.reader, self.sample = reader, sample

    def builds(self) -> None:
        priority = self.reader.build().priority
        require(isinstance(priority, int), f"priority must be an integer, but is {priority!r}.")

    def foreign_files(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in _FOREIGN.items():
                path = Path(folder, name)
                path.write_bytes(content)
                with attempt(f"It is asked about every file, and must say no to {name}."):
                    require(not self._recognises(path), "It says yes.")

    def reads(self) -> None:
        with self._copy() as (path, files):
            before = [_digest(file) for file in files]
            require(self._recognises(path), f"It does not recognise {path.name}.")
            variables = self.reader.build().read(path)
            require(
                isinstance(variables, dict)
                and variables
                and all(isinstance(variable, Variable) for variable in variables.values()),
                "read must return a dict of one or more capsule_zoo.scenes.Variable, by name.",
            )
            for name, variable in variables.items():
                shape, axes = variable.data.shape, variable.axes
                require(
                    len(shape) in (2, 3) and variable.data.dtype.kind in "biuf",
                    f"'{name}' must be numbers on 2 or 3 axes, not {variable.data.dtype} {shape}.",
                )
                require(
                    axes is None
                    or len(shape) == 2
                    or sorted(axes.split(",")) == ["bands", "cols", "rows"],
                    f"The axes of '{name}' must be like 'bands,rows,cols', but are {axes!r}.",
                )
            require(before == [_digest(file) for file in files], "Reading changes the file.")

    def windows(self) -> None:
        with self._copy() as (path, _):
            for name, variable in self.reader.build().read(path).items():
                window = tuple(slice(size // 3, size // 2 + 1) for size in variable.data.shape)
                whole = _values(variable)
                require(
                    whole.shape == tuple(variable.data.shape)
                    and np.array_equal(variable.data[window], whole[window], equal_nan=True),
                    f"A window of '{name}' is not that part of the whole array.",
                )

    def truncated_file(self) -> None:
        with self._copy() as (path, _):
            whole = self._read_whole(path)
        with self._copy() as (path, files):
            # A larger file of the same name may be unrelated, and then cutting it changes nothing.
            for file in sorted(files, key=lambda file: -file.stat().st_size):
                os.truncate(file, file.stat().st_size // 2)
                try:
                    found = self._read_whole(path)
                except Exception:
                    return  # open_scene reports any error here as a damaged file.
                for name, values in found.items():
                    require(
                        name in whole and np.array_equal(values, whole[name], equal_nan=True),
                        f"With {file.name} cut short it gives other values for '{name}' and says "
                        "nothing. Compare the size with the header, and raise InputError.",
                    )

    def _read_whole(self, path: Path) -> dict[str, Any]:
        return {name: _values(found) for name, found in self.reader.build().read(path).items()}

    def _recognises(self, path: Path) -> bool:
        reader: Reader = self.reader.build()
        with path.open("rb") as file:
            return reader.recognises(path, file.read(_HEAD_BYTES))

    @contextmanager
    def _copy(self) -> Iterator[tuple[Path, list[Path]]]:
        """Copy the sample, with any header or data file, to where harm does not matter."""
        if self.sample is None:
            raise NotApplicable("It needs a small file in the reader's format: give it as --data.")
        stem = self.sample.stem
        family = [
            path
            for path in self.sample.parent.iterdir()
            if path.is_file() and (path.name == stem or path.name.startswith(f"{stem}."))
        ]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            files = [
                shutil.copyfile(path, Path(folder, path.name)) for path in {self.sample, *family}
            ]
            yield Path(folder, self.sample.name), files


def _values(variable: Variable) -> Any:
    return np.array(variable.data[(slice(None),) * len(variable.data.shape)])


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
