"""Dividing toys by the direction from which they are seen, as Hinton, Sabour and Frosst do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from capsule_zoo import Dataset, InputError
from capsule_zoo.images import ImageData

View = Literal["azimuth", "elevation"]

# The column of smallNORB's info file, the codes that it may hold, and those to train on.
VIEWPOINTS = {
    "azimuth": (2, range(0, 36, 2), (30, 32, 34, 0, 2, 4)),
    "elevation": (1, range(9), (0, 1, 2)),
}
_HOLD_OUT_EVERY = 5


class ViewpointDataset(Dataset):
    """Toys with smallNORB's factors: instance, elevation, azimuth and light.

    Args:
        novel: Train on a third of the azimuths or elevations only. The test set is then also
            scored in two parts, ``familiar`` and ``novel``.
        hold_out: With ``novel``, leave a fifth of the training toys out, as the set ``held-out``.
    """

    def __init__(
        self, data_dir: Path | None = None, *, novel: View | None = None, hold_out: bool = False
    ) -> None:
        super().__init__(data_dir)
        if hold_out and novel is None:
            raise InputError(
                "dataset.hold_out needs dataset.novel. Add --set dataset.novel=azimuth"
            )
        self.novel, self.hold_out = novel, hold_out

    def divide(self, data: ImageData, factors: Sequence[NDArray[Any]]) -> ImageData:
        """Train on familiar views only, given the factors of the training and the test images."""
        if self.novel is None:
            return data
        column, _, codes = VIEWPOINTS[self.novel]
        trained, familiar = (np.isin(side[:, column], codes) for side in factors)
        test = data.tests["test"]
        tests = {"test": test, "familiar": test.subset(familiar), "novel": test.subset(~familiar)}
        if self.hold_out:
            instances = factors[0][:, 0]
            is_held = np.isin(instances, np.unique(instances)[::_HOLD_OUT_EVERY])
            tests["held-out"] = replace(data.train.subset(trained & is_held), redraw=None)
            trained &= ~is_held
        return replace(data, train=data.train.subset(trained), tests=tests)
