"""The fully connected capsule layer."""

import math

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules, RoutingShape
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers.routed import RoutedLayer, as_capsules
from capsule_zoo.layers.terms import carry_terms, take_terms
from capsule_zoo.registry.components import Spec


class DenseCapsules(RoutedLayer):
    """Every child votes for every parent through a matrix of its own, and a routing combines them.

    With its defaults this is Procedure 1 of Sabour, Frosst and Hinton (2017): three passes, no
    bias, gradients through every pass.

    Args:
        routing: A name, ``{"name": ..., option: value}``, or a class; the default if None.
        squash: Likewise. None takes the routing's own.
        backend: "auto", "reference", "torch", "native" or "triton".
        matrix: Read each pose as a square matrix, 4x4 for 16 values, and vote by multiplying it
            on the right with a learned one of the same size.
        grid: The rows and columns that the children lie on, in the order (type, row, col). All
            children of a type then share their transforms, and ``weight`` has a row per type.
        coordinates: Add each child's column and row on ``grid``, scaled to (0, 1), to its votes:
            to the top two entries of a matrix's last column, or the first two of a vector.
        rescale: Start the transforms so that children of length 0.5 or more give parents as long,
            as a stack needs. False keeps what the routing's ``init_weight`` gives.
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        routing: Spec | None = None,
        squash: Spec | None = None,
        backend: str = "auto",
        *,
        matrix: bool = False,
        grid: tuple[int, int] | None = None,
        coordinates: bool = False,
        rescale: bool = True,
    ) -> None:
        shape = RoutingShape(in_capsules, in_dim, out_capsules, out_dim)
        super().__init__(shape, routing, squash, backend, matrix=matrix)
        if grid is not None and (min(grid) < 1 or in_capsules % math.prod(grid)):
            raise InputError(
                f"{in_capsules} capsules do not fill a grid of {grid} a whole number of times. "
                "Give in_capsules as types * rows * cols."
            )
        if coordinates and (grid is None or out_dim < 2):
            raise InputError(
                "Coordinate addition needs the children's grid, and an out_dim of at least 2, but "
                f"got grid={grid} and {out_dim}."
            )
        self.grid, self.coordinates = None if grid is None else (grid[0], grid[1]), coordinates
        self.weight = self._new_weight(in_capsules // math.prod(grid or ()), rescale=rescale)

    def forward(self, inputs: Tensor | Capsules) -> Capsules:
        """Route ``(batch, in_capsules, in_dim)`` poses, or Capsules, to the parents."""
        children = as_capsules(inputs)
        if children.pose.shape[1:] != (self.shape.in_capsules, self.shape.in_dim):
            raise InputError(
                f"This layer takes poses shaped (batch, {self.shape.in_capsules}, "
                f"{self.shape.in_dim}), but got {tuple(children.pose.shape)}."
            )
        weight: Tensor = self.weight
        shift = None
        if self.grid is not None:
            if children.grid not in (None, self.grid):
                raise InputError(f"This layer takes a grid of {self.grid}, not {children.grid}.")
            weight = weight[:, None].expand(-1, math.prod(self.grid), -1, -1, -1).flatten(0, 1)
            shift = self._make_coordinates(*self.grid) if self.coordinates else None
        routed = self._route(Votes(children.pose, weight, shift), children)
        parents = Capsules(routed.pose, routed.activation, routed.logits)
        return carry_terms(children, take_terms(routed, parents))

    def _make_coordinates(self, rows: int, cols: int) -> Tensor:
        """Return what coordinate addition adds to the votes of each child."""
        side = self.weight.shape[-1]
        across, down = (side - 1, 2 * side - 1) if self.matrix else (0, 1)
        places = self.weight.new_zeros(len(self.weight), rows, cols, self.shape.out_dim)
        centres = torch.arange(max(rows, cols), device=places.device, dtype=places.dtype) + 0.5
        places[..., across], places[..., down] = centres[:cols] / cols, centres[:rows, None] / rows
        return places.flatten(0, 2)[:, None].expand(-1, self.shape.out_capsules, -1)
