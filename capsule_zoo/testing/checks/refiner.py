"""The checks of a refiner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.registry.components import Component
from capsule_zoo.scenes import Scene
from capsule_zoo.testing.checks.modules import attempt
from capsule_zoo.testing.results import Checks, require

ROWS, COLS, BANDS, CLASSES = 24, 45, 7, 3


def checks(refiner: Component) -> Checks:
    subject = _Refiner(refiner)
    return {
        "shapes": subject.shapes,
        "keeps-a-good-map": subject.keeps_a_good_map,
        "no-state": subject.no_state,
        "no-training-pixels": subject.no_training_pixels,
        "no-data": subject.no_data,
    }


@dataclass
class _Case:
    """Three upright fields with spectra of their own, and scores that are right everywhere."""

    truth: NDArray[Any]
    cube: NDArray[np.float32]
    scores: NDArray[np.float32]
    pinned: NDArray[Any]
    valid: NDArray[np.bool_]

    @classmethod
    def new(cls) -> "_Case":
        random = np.random.default_rng(0)
        truth = np.tile(np.arange(COLS) * CLASSES // COLS, (ROWS, 1))
        cube = random.random((CLASSES, BANDS))[truth] + 0.02 * random.random((ROWS, COLS, BANDS))
        scores = 0.7 * np.eye(CLASSES)[truth] + 0.2 * random.random((ROWS, COLS, CLASSES))
        pinned = np.where(random.random((ROWS, COLS)) < 0.05, truth, -1)
        valid = np.ones((ROWS, COLS), bool)
        return cls(truth, cube.astype(np.float32), scores.astype(np.float32), pinned, valid)

    def refined_by(self, refiner: Any) -> NDArray[Any]:
        refined = refiner.refine(self.scores, Scene(self.cube), self.pinned, self.valid)
        found = getattr(refined, "shape", type(refined).__name__)
        require(
            isinstance(refined, np.ndarray) and refined.shape == self.scores.shape,
            f"It must return (rows, cols, classes) = {self.scores.shape} scores, but gave {found}.",
        )
        require(np.isfinite(refined[self.valid]).all(), "Its scores hold NaN or infinity.")
        return np.array(refined)


class _Refiner:
    def __init__(self, refiner: Component) -> None:
        self.refiner = refiner

    def shapes(self) -> None:
        _Case.new().refined_by(self.refiner.build())

    def keeps_a_good_map(self) -> None:
        self._require_good_map(_Case.new())

    def no_state(self) -> None:
        refiner, case, untouched = self.refiner.build(), _Case.new(), _Case.new()
        first = case.refined_by(refiner)
        for name in ("scores", "cube", "pinned", "valid"):
            require(
                np.array_equal(getattr(case, name), getattr(untouched, name)),
                f"It overwrites the {name} that it is given. Work on a copy.",
            )
        require(
            np.allclose(case.refined_by(refiner), first, atol=1e-6),
            "The same input gives another result the second time.",
        )

    def no_training_pixels(self) -> None:
        case = _Case.new()
        case.pinned[:] = -1
        with attempt("It fails with no pixel pinned, as on a cube that was not trained on."):
            self._require_good_map(case)

    def no_data(self) -> None:
        case = _Case.new()
        hole = np.s_[3:9, 10:20]
        case.cube[hole], case.scores[hole], case.pinned[hole], case.valid[hole] = (
            np.nan,
            0,
            -1,
            False,
        )
        with attempt("It fails where the cube holds NaN. Leave out pixels that are not valid."):
            self._require_good_map(case)

    def _require_good_map(self, case: _Case) -> None:
        right = case.refined_by(self.refiner.build()).argmax(axis=-1) == case.truth
        share = right[case.valid].mean()
        require(share >= 0.9, f"Of a map that was right everywhere, it leaves {share:.0%} right.")
