"""NumPy's ``.npy`` and ``.npz``."""

from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import RawArray, Reader, Variable, rearranged, require_memory
from capsule_zoo_datasets.readers.entries import Entry
from capsule_zoo_datasets.readers.named_arrays import variables_of


class NumPyReader(Reader):
    """NumPy's .npy and .npz files. Pickled objects are never loaded."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        is_archive = head.startswith(b"PK\x03\x04") and b".npy" in head[:300]
        return is_archive or head.startswith(np.lib.format.MAGIC_PREFIX)

    def read(self, path: Path) -> dict[str, Variable]:
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise InputError(
                f"{path}: it holds pickled Python objects, which are never loaded. Save a plain "
                "array of numbers with numpy.save, or several with numpy.savez."
            ) from error
        if isinstance(loaded, np.memmap):
            step = 1 if loaded.flags.c_contiguous else -1
            stored = RawArray(path, loaded.shape[::step], loaded.dtype, loaded.offset)
            data = rearranged(stored, range(loaded.ndim)[::step])
            return variables_of(path, {"array": Entry(data)})
        entries = {}
        with loaded:
            require_memory(path, sum(member.file_size for member in loaded.zip.infolist()))
            for name in loaded.files:
                try:
                    entries[name] = Entry(np.asarray(loaded[name]))
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    notice(f"{path}: '{name}' holds pickled Python objects, and is skipped.")
        return variables_of(path, entries)
