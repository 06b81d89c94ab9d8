"""NumPy's ``.npy`` and ``.npz``."""

from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.io.arrays import RawArray, read_npz, rearrange
from capsule_zoo_datasets.readers.shared.entries import Entry
from capsule_zoo_datasets.readers.shared.named_arrays import list_rasters


class NumPyReader(Reader):
    """NumPy's .npy and .npz files. Pickled objects are never loaded."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        is_archive = head.startswith(b"PK\x03\x04") and b".npy" in head[:300]
        return is_archive or head.startswith(np.lib.format.MAGIC_PREFIX)

    def read(self, path: Path) -> dict[str, Variable]:
        try:
            mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise InputError(f"{path}: it holds pickled objects. Save a plain array.") from error
        if not isinstance(mapped, np.memmap):
            mapped.close()
            return list_rasters(path, {name: Entry(a) for name, a in read_npz(path).items()})
        step = 1 if mapped.flags.c_contiguous else -1
        stored = RawArray(path, mapped.shape[::step], mapped.dtype, mapped.offset)
        return list_rasters(path, {"array": Entry(rearrange(stored, range(mapped.ndim)[::step]))})
