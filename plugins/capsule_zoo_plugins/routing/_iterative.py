"""What the routings with several passes share."""

from torch import nn

from capsule_zoo import Routing, RoutingShape


class IterativeRouting(Routing):
    """A routing that revises its couplings in several passes.

    Args:
        iterations: The number of passes.
    """

    def __init__(self, shape: RoutingShape, squash: nn.Module, *, iterations: int = 3) -> None:
        super().__init__(shape, squash)
        if iterations < 1:
            raise ValueError(f"iterations must be at least 1, got {iterations}.")
        self.iterations = iterations
