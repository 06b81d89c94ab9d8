"""A connection that skips capsule layers."""

from dataclasses import replace

from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules
from capsule_zoo.layers.routed import as_capsules


class ResidualCapsules(nn.Sequential):
    """Capsule layers in a row, whose input is added to their output, which must be of its shape.

    Poses are summed after the routing and not squashed again, so they may be longer than 1.
    Activations are averaged.
    """

    def forward(self, inputs: Tensor | Capsules) -> Capsules:
        """Return the children plus what the layers make of them."""
        children = as_capsules(inputs)
        parents: Capsules = super().forward(children)
        require_same_shape(children.pose.shape[1:], parents.pose.shape[1:])
        pose, activation = children.pose + parents.pose, children.activation + parents.activation
        return replace(parents, pose=pose, activation=activation / 2, logits=None)


def require_same_shape(before: tuple[int, ...], after: tuple[int, ...], where: str = "") -> None:
    """Refuse to add capsules that do not match one to one."""
    if before != after:
        taken, given = ("x".join(map(str, shape)) for shape in (before, after))
        raise InputError(
            f"{where}a residual connection adds a layer's input to its output, but {taken} becomes "
            f"{given}. Keep the types and dim, and give a convolution stride 1 and padding."
        )
