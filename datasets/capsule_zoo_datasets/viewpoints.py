"""Dividing toys by the direction from which they are seen, as Hinton, Sabour and Frosst do."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from capsule_zoo import InputError
from capsule_zoo.images import ImageData

Viewpoint = Literal["azimuth", "elevation"]

# The column of smallNORB's info file, the codes that it may hold, and those to train on.
VIEWPOINTS = {
    "azimuth": (2, range(0, 36, 2), (30, 32, 34, 0, 2, 4)),
    "elevation": (1, range(9), (0, 1, 2)),
}
_HOLD_OUT_EVERY = 5


def divide_by_viewpoint(
    data: ImageData,
    train_factors: NDArray[Any],
    test_factors: NDArray[Any],
    novel: Viewpoint | None,
    hold_out: bool,
) -> ImageData:
    """Train on familiar views only, and add the sets ``familiar``, ``novel`` and ``held-out``."""
    if novel is None:
        if hold_out:
            raise InputError(
                "dataset.hold_out needs dataset.novel. Add --set dataset.novel=azimuth"
            )
        return data
    column, _, codes = VIEWPOINTS[novel]
    trained, familiar = (np.isin(each[:, column], codes) for each in (train_factors, test_factors))
    test = data.tests["test"]
    tests = {"test": test, "familiar": test.subset(familiar), "novel": test.subset(~familiar)}
    if hold_out:
        instances = train_factors[:, 0]
        is_held = np.isin(instances, np.unique(instances)[::_HOLD_OUT_EVERY])
        tests["held-out"] = replace(data.train.subset(trained & is_held), redraw=None)
        trained &= ~is_held
    return replace(data, train=data.train.subset(trained), tests=tests)
