"""The contract of a named data set."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capsule_zoo.images import ImageData
    from capsule_zoo.scenes.scene import Scene


class Dataset:
    """A named scene or set of images. ``data_dir`` is where the user put its files, if anywhere."""

    def __init__(self, data_dir: Path | None = None) -> None:
        self.data_dir = data_dir

    def fetch(self) -> list[Path]:
        """Make sure that its files are present and whole, downloading if need be; list them."""
        return []

    def load(self) -> "Scene | ImageData":
        """Return the data."""
        raise NotImplementedError(f"{type(self).__name__} must define load().")
