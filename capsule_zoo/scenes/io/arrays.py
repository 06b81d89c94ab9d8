"""Arrays that stay in their file until a window of them is asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.io.limits import reading, require_room, shape_text
from capsule_zoo.scenes.scene import Array

Window = tuple[slice, ...]


class FileArray(ABC):
    """An array in the file at ``path``, indexed like NumPy's. A subclass reads one window."""

    def __init__(self, path: Path, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.path = path.absolute()
        self.shape = tuple(int(length) for length in shape)
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, window: Window) -> NDArray[Any]:
        """Return a window: for each axis a slice that is within bounds and not empty."""

    def __getitem__(self, index: Any) -> NDArray[Any]:
        parts = list(index) if isinstance(index, tuple) else [index]
        gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        parts[gap : gap + 1] = []
        parts[gap:gap] = [slice(None)] * (len(self.shape) - len(parts))
        window, within = [], []
        for part, length in zip(parts, self.shape, strict=True):
            if isinstance(part, slice) and (part.step or 1) > 0:
                start, stop, step = part.indices(length)
                window.append(slice(start, max(start, stop)))
                within.append(slice(None, None, step))
            else:
                window.append(slice(0, length))
                within.append(part)
        shape = [part.stop - part.start for part in window]
        if not all(shape):
            return np.empty(shape, self.dtype)[tuple(within)]
        require_room(self.path, math.prod(shape) * self.dtype.itemsize)
        with reading(self.path):
            return self.read(tuple(window)).astype(self.dtype, copy=False)[tuple(within)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)


class RawArray(FileArray):
    """Uncompressed values in C order, from byte ``offset`` of a file.

    The file is mapped only during a read, as mapped pages count as the process's memory.
    """

    def __init__(self, path: Path, shape: Sequence[int], dtype: DTypeLike, offset: int = 0) -> None:
        super().__init__(path, shape, dtype)
        self.stored, self.offset = np.dtype(dtype), offset
        size, end = path.stat().st_size, offset + self.nbytes
        if size < end:
            raise InputError(
                f"{path}: the file has {size} bytes, but its header describes {end} "
                f"({shape_text(self.shape)} values of {self.dtype} from byte {offset}). It is "
                "truncated, or the header is wrong; copy it again or correct the header."
            )

    def read(self, window: Window) -> NDArray[Any]:
        mapped = np.memmap(self.path, self.stored, "r", self.offset, self.shape)
        return np.array(mapped[window], self.dtype)


class _Rearranged(FileArray):
    def __init__(self, source: FileArray, axes: Sequence[int]) -> None:
        super().__init__(source.path, [source.shape[axis] for axis in axes], source.dtype)
        self.source, self.axes = source, list(axes)

    def read(self, window: Window) -> NDArray[Any]:
        parts = dict(zip(self.axes, window, strict=True))
        index = tuple(parts.get(axis, slice(None)) for axis in range(len(self.source.shape)))
        return np.asarray(rearrange(self.source[index], self.axes))


def rearrange(data: Array, axes: Sequence[int]) -> Array:
    """Return ``data`` with these axes in this order; a ``FileArray`` stays unread.

    The axes left out must have length 1.
    """
    if list(axes) == list(range(len(data.shape))):
        return data
    if isinstance(data, FileArray):
        return _Rearranged(data, axes)
    dropped = [axis for axis in range(len(data.shape)) if axis not in axes]
    return data[...].transpose(*dropped, *axes)[(0,) * len(dropped)]


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    """Read every array of an ``.npz`` archive, but for pickled objects."""
    arrays = {}
    with reading(path), path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        require_room(path, sum(member.file_size for member in archive.zip.infolist()))
        for name in archive.files:
            try:
                arrays[name] = np.asarray(archive[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                notice(f"{path}: '{name}' holds pickled Python objects, and is skipped.")
    return arrays
