"""The checks of a refiner."""

from typing import Any

import numpy as np

from capsule_zoo.scenes import Scene
from capsule_zoo.testing.checks.suite import Suite, attempt, require

ROWS, COLS, BANDS, CLASSES = 24, 45, 7, 3
TRUTH = np.tile(np.arange(COLS) * CLASSES // COLS, (ROWS, 1))


class _Fields:
    """Three upright fields with spectra of their own, and scores that are right everywhere."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        cube = random.random((CLASSES, BANDS))[TRUTH] + 0.02 * random.random((ROWS, COLS, BANDS))
        scores = 0.7 * np.eye(CLASSES)[TRUTH] + 0.2 * random.random((ROWS, COLS, CLASSES))
        self.cube, self.scores = cube.astype(np.float32), scores.astype(np.float32)
        self.pinned = np.where(random.random((ROWS, COLS)) < 0.05, TRUTH, -1)
        self.valid = np.ones((ROWS, COLS), bool)

    def refine(self, refiner: Any) -> Any:
        refined = refiner.refine(self.scores, Scene(self.cube), self.pinned, self.valid)
        found = refined.shape if isinstance(refined, np.ndarray) else type(refined).__name__
        otherwise = f"It must return (rows, cols, classes) = {self.scores.shape}, but gave {found}."
        require(found == self.scores.shape, otherwise)
        require(np.isfinite(refined[self.valid]).all(), "Its scores hold NaN or infinity.")
        return refined.copy()


class RefinerChecks(Suite):
    def check_shapes(self) -> None:
        _Fields().refine(self.component.build())

    def check_keeps_a_good_map(self, fields: _Fields | None = None) -> None:
        fields = fields or _Fields()
        right = fields.refine(self.component.build()).argmax(axis=-1) == TRUTH
        share = right[fields.valid].mean()
        require(share >= 0.9, f"Of a map that was right everywhere, it leaves {share:.0%} right.")

    def check_no_state(self) -> None:
        refiner, fields = self.component.build(), _Fields()
        first = fields.refine(refiner)
        for name, untouched in vars(_Fields()).items():
            is_same = np.array_equal(getattr(fields, name), untouched)
            require(is_same, f"It overwrites the {name} that it is given. Work on a copy.")
        repeats = np.allclose(fields.refine(refiner), first, atol=1e-6)
        require(repeats, "The same input gives another result the second time.")

    def check_no_training_pixels(self) -> None:
        fields = _Fields()
        fields.pinned[:] = -1
        with attempt("It fails with no pixel pinned, as on a cube that was not trained on."):
            self.check_keeps_a_good_map(fields)

    def check_no_data(self) -> None:
        fields, hole = _Fields(), np.s_[3:9, 10:20]
        fields.cube[hole], fields.scores[hole] = np.nan, 0
        fields.pinned[hole], fields.valid[hole] = -1, False
        with attempt("It fails where the cube holds NaN. Leave out pixels that are not valid."):
            self.check_keeps_a_good_map(fields)
