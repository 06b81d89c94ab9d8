"""Cross-validation that keeps neighbouring pixels on one side."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree
from sklearn.model_selection import BaseCrossValidator, GroupKFold

from capsule_zoo._base.errors import InputError
from capsule_zoo.estimator.layouts import as_pixels
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import resolve
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings


@dataclass(eq=False, repr=False)
class SpatialBlockSplit(BaseCrossValidator):
    """K folds of square blocks, for ``X`` that holds the row and column of each pixel.

    Every pixel is tested exactly once. The blocks come from ``X`` itself, so no ``groups`` need
    passing, and it nests: use it in ``GridSearchCV`` and in the ``cross_val_score`` around that.

    Args:
        n_splits: The number of folds.
        block_size: The side of a block, in pixels.
        buffer: Training pixels this close to a test pixel, along rows and columns, are left out.
            None takes how far the default model reads around a pixel.
        random_state: Seeds the dealing of blocks to folds.
    """

    n_splits: int = 5
    _: KW_ONLY
    block_size: int = 24
    buffer: int | None = None
    random_state: int = 0

    def __post_init__(self) -> None:
        if self.buffer is None:
            model = resolve("model", default_name("scene model")).cls
            self.buffer = PreprocessSettings(**model.preprocessing).span // 2
        if self.n_splits < 2 or self.block_size < 1 or self.buffer < 0:
            raise InputError(f"{self}: n_splits must be at least 2, block_size 1 and buffer 0.")

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(
        self, X: ArrayLike, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Yield the training and test indices of each fold."""
        pixels = as_pixels(X)
        corners, blocks = np.unique(pixels // self.block_size, axis=0, return_inverse=True)
        if len(corners) < self.n_splits:
            raise InputError(
                f"The pixels lie in {len(corners)} block(s) of {self.block_size}, too few for "
                f"{self.n_splits} folds. Lower block_size or n_splits."
            )
        folds = GroupKFold(self.n_splits, shuffle=True, random_state=self.random_state)
        for rest, test in folds.split(pixels, groups=blocks.ravel()):
            gaps, _ = KDTree(pixels[test]).query(pixels[rest], p=np.inf)
            if not (gaps > self.buffer).any():
                raise InputError(
                    f"A buffer of {self.buffer} leaves a fold nothing to train on. Lower it, or "
                    "raise block_size."
                )
            yield rest[gaps > self.buffer], test
