"""The contract of a file reader."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from capsule_zoo.scenes.scene import Array, Metadata


@dataclass(frozen=True, eq=False)
class Variable(Metadata):
    """A 2-D or 3-D numeric array in a file, with whatever ``Metadata`` the file has for it.

    Attributes:
        data: The values: a NumPy array, or a ``FileArray`` to leave them on disk.
        axes: The order of the axes, such as ``"bands,rows,cols"``, if the file says.
        usual_axes: The order to assume for a 3-D array if nothing settles it.
        band_names: What ``inspect`` calls each band.
    """

    data: Array
    axes: str | None = None
    usual_axes: str = "rows,cols,bands"
    band_names: tuple[str, ...] = ()


class Reader(ABC):
    """Lists the arrays in one kind of file.

    Choosing the cube and the labels among them, settling the order of axes and checking the
    result are done for every reader alike, by ``open_scene``.

    Attributes:
        priority: Of the readers that recognise a file, the highest reads it. The built-in ones
            are below 0, so a reader of one sensor's HDF5 layout comes before the general one.
    """

    priority: ClassVar[int] = 0

    @abstractmethod
    def recognises(self, path: Path, head: bytes) -> bool:
        """Say whether the file, whose first 4096 bytes are ``head``, is of this kind."""

    @abstractmethod
    def read(self, path: Path) -> dict[str, Variable]:
        """Return the file's possible cubes and label maps by name, or raise ``InputError``."""
