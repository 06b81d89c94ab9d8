"""HDF5 and netCDF-4."""

from pathlib import Path

import h5py

from capsule_zoo.scenes import Reader, Variable
from capsule_zoo_datasets.readers.hdf5_files import entry_of, open_file, walk
from capsule_zoo_datasets.readers.matlab import read_v73
from capsule_zoo_datasets.readers.named_arrays import variables_of
from capsule_zoo_datasets.readers.sensors import LAYOUTS


class HDF5Reader(Reader):
    """HDF5 and netCDF-4 with any names and order of axes, and NEON, PRISMA, EMIT and Tanager."""

    priority = -2

    def recognises(self, path: Path, head: bytes) -> bool:
        return bool(h5py.is_hdf5(path))

    def read(self, path: Path) -> dict[str, Variable]:
        with open_file(path) as file:
            entries = {name: entry_of(path, node) for name, node in walk(path, file)}
        # Repacking a MATLAB file drops its header, but leaves its axes reversed.
        if any("MATLAB_class" in entry.attributes for entry in entries.values()):
            return variables_of(path, read_v73(path), column_major=True)
        for layout in LAYOUTS:
            if variables := layout(path, entries):
                return variables
        return variables_of(path, entries)
