"""A scene while it waits its turn: its grid, and its labels and split packed."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import without_notices
from capsule_zoo._base.files import atomic_path
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split


class Sheet:
    """Packed, a label map takes kilobytes. Given a way to ``reopen`` the cube, it lets go of that.

    Attributes:
        grid: The scene without its values and labels.
        class_ids: Those that its labels hold.
        counts: For each side, the number of pixels of each class.
    """

    def __init__(
        self, scene: Scene, name: str = "", reopen: Callable[[], Scene] | None = None
    ) -> None:
        self.name, self._reopen = name, reopen or (lambda: scene)
        self.adopt(scene)

    def adopt(self, scene: Scene, split: Split | None = None) -> None:
        """Take the labels and classes that its scene has been given, and a split of them."""
        self.grid = replace(scene, cube=np.broadcast_to(np.uint8(0), scene.shape), labels=None)
        nothing = np.zeros(scene.shape[:2], bool)
        self.labels = nothing if scene.labels is None else scene.labels
        self.split = split or Split(nothing, nothing, nothing)

    @property
    def labels(self) -> NDArray[Any]:
        return self._unpack(self._labels, np.int32)

    @labels.setter
    def labels(self, labels: NDArray[Any]) -> None:
        self._labels = zlib.compress(np.ascontiguousarray(labels, np.int32).data)
        self.class_ids = list(count_classes(labels))

    @property
    def split(self) -> Split:
        return Split(*(self._unpack(side, bool) for side in self._sides))

    @split.setter
    def split(self, split: Split) -> None:
        masks, labels = vars(split), self.labels
        self._sides = [zlib.compress(mask.tobytes()) for mask in masks.values()]
        self.counts = {side: count_classes(labels[mask]) for side, mask in masks.items()}

    def count(self, *sides: str) -> int:
        """Return the number of pixels on these sides."""
        return sum(sum(self.counts[side].values()) for side in sides)

    def open(self) -> Scene:
        """Return the scene with these labels. What there was to say of its file has been said."""
        with without_notices():
            cube = self._reopen().cube
        return replace(self.grid, cube=cube, labels=self.labels if self.class_ids else None)

    def list_known_pixels(self, class_ids: Sequence[int]) -> NDArray[np.int64]:
        """Return the row, column and class index of each training and validation pixel."""
        known = self.split.known
        classes = np.searchsorted(class_ids, self.labels[known])
        return np.column_stack([np.argwhere(known), classes]).astype(np.int64)

    def _unpack(self, packed: bytes, dtype: Any) -> NDArray[Any]:
        return np.frombuffer(zlib.decompress(packed), dtype).reshape(self.grid.shape[:2]).copy()


def count_classes(labels: NDArray[Any]) -> dict[int, int]:
    """Return the number of labels of each class."""
    ids, sizes = np.unique(labels[labels > 0], return_counts=True)
    return dict(zip(ids.tolist(), sizes.tolist(), strict=True))


def save_sheets(sheets: Sequence[Sheet], split_path: Path, labels_path: Path) -> None:
    """Write two ``.npz`` files, an array at a time. Several scenes' keys end in ``-0`` and on."""
    for path, keys in ((split_path, SIDES), (labels_path, ("labels",))):
        with (
            atomic_path(path) as temporary,
            zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for index, sheet in enumerate(sheets):
                arrays = {"labels": sheet.labels, **vars(sheet.split)}
                suffix = f"-{index}" if len(sheets) > 1 else ""
                for key in keys:
                    with archive.open(f"{key}{suffix}.npy", "w", force_zip64=True) as file:
                        np.save(file, arrays[key])
