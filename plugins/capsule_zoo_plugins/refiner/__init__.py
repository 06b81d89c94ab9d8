"""Built-in refiners, and the arrays that they work on."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
Indices = NDArray[np.integer]
Mask = NDArray[np.bool_]
