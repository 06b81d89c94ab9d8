"""NumPy's ``.npy`` and ``.npz``."""

from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.io.arrays import RawArray, read_npz, rearrange
from capsule_zoo.scenes.io.limits import file_head
from capsule_zoo_datasets.readers.named_arrays import Entry, list_rasters


class NumPyReader(Reader):
    """NumPy's .npy and .npz files. Pickled objects are never loaded."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        is_archive = head.startswith(b"PK") and b".npy" in head[:300]
        return is_archive or head.startswith(np.lib.format.MAGIC_PREFIX)

    def read(self, path: Path) -> dict[str, Variable]:
        head = file_head(path)
        if head.startswith(b"PK"):
            return list_rasters(path, {name: Entry(a) for name, a in read_npz(path).items()})
        if b"'|O'" in head.partition(b"\n")[0]:
            raise InputError(f"{path}: it holds pickled objects. Save a plain array.")
        mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        step = 1 if mapped.flags.c_contiguous else -1
        stored = RawArray(path, mapped.shape[::step], mapped.dtype, mapped.offset)
        return list_rasters(path, {"array": Entry(rearrange(stored, range(mapped.ndim)[::step]))})
