"""The checks of a file reader."""

import filecmp
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import Variable
from capsule_zoo.scenes.io.axes import parse_axes
from capsule_zoo.testing.checks.suite import Finding, Suite, attempt, require

_HEAD_BYTES = 4096
_FOREIGN = {
    "empty.unknown": b"",
    "notes.unknown": b"Shopping list: tea, milk.\n",
    "noise.unknown": hashlib.shake_128(b"noise").digest(_HEAD_BYTES),
}


class ReaderChecks(Suite):
    def check_builds(self) -> None:
        if self.data is not None and not self.data.is_file():
            raise InputError(f"{self.data}: no such file. Give a small one in the reader's format.")
        priority = self.component.build().priority
        require(isinstance(priority, int), f"priority must be an integer, but is {priority!r}.")

    def check_foreign_files(self) -> None:
        for name, content in _FOREIGN.items():
            (self.scratch / name).write_bytes(content)
            with attempt(f"It is asked about every file, and must say no to {name}."):
                require(not self._recognises(self.scratch / name), "It says yes.")

    def check_reads(self) -> None:
        path, originals = self._copy_sample()
        require(self._recognises(path), f"It does not recognise {path.name}.")
        variables = self.component.build().read(path)
        expected = "read must return a dict of one or more scenes.Variable, by name."
        require(isinstance(variables, dict) and variables, expected)
        for name, variable in variables.items():
            require(isinstance(variable, Variable), expected)
            shape, dtype, axes = variable.data.shape, variable.data.dtype, variable.axes
            is_raster = len(shape) in (2, 3) and dtype.kind in "biuf"
            require(is_raster, f"'{name}' must be numbers on 2 or 3 axes, not {dtype} {shape}.")
            otherwise = f"The axes of '{name}' must be like 'bands,rows,cols', not {axes!r}."
            require(axes is None or len(shape) == 2 or parse_axes(axes), otherwise)
        for file, original in originals.items():
            require(filecmp.cmp(file, original, shallow=False), f"Reading changes {file.name}.")

    def check_windows(self) -> None:
        path, _ = self._copy_sample()
        for name, variable in self.component.build().read(path).items():
            shape, whole = tuple(variable.data.shape), _read_values(variable)
            window = tuple(slice(size // 3, size // 2 + 1) for size in shape)
            is_part = np.array_equal(variable.data[window], whole[window], equal_nan=True)
            otherwise = f"A window of '{name}' is not that part of the whole array."
            require(whole.shape == shape and is_part, otherwise)

    def check_truncated_file(self) -> None:
        whole = self._read_whole(self._copy_sample()[0])
        path, files = self._copy_sample()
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
        return {name: _read_values(v) for name, v in self.component.build().read(path).items()}

    def _recognises(self, path: Path) -> bool:
        with path.open("rb") as file:
            return self.component.build().recognises(path, file.read(_HEAD_BYTES))

    def _copy_sample(self) -> tuple[Path, dict[Path, Path]]:
        """Copy the sample, with any header or data file. Return it, and each copy's original."""
        if self.data is None:
            raise Finding("It needs a small file in the reader's format, as --data.", "skipped")
        folder, originals = Path(tempfile.mkdtemp(dir=self.scratch)), {}
        for path in self.data.parent.iterdir():
            if path.is_file() and f"{path.name}.".startswith(f"{self.data.stem}."):
                originals[shutil.copyfile(path, folder / path.name)] = path
        return folder / self.data.name, originals


def _read_values(variable: Variable) -> Any:
    return np.array(variable.data[(slice(None),) * len(variable.data.shape)])
