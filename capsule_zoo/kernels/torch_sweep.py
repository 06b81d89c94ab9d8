"""The sweep in torch operations: any device, any type, derivatives of any order."""

import torch
from torch import Tensor

from capsule_zoo.kernels.normalisers import normalise


class TorchSweep:
    """Poses and weights, arranged once so that each pass is two matrix products.

    The target is carried back into the children's space, ``<W u, V> = <u, W'V>``, so no vote is
    formed. Children lie on the last axis, which keeps the softmax and the sums vectorised.
    """

    def __init__(self, poses: Tensor, weight: Tensor) -> None:
        self.poses = poses.transpose(1, 2).contiguous()  # (batch, in_dim, children)
        self.weight = weight.permute(1, 2, 3, 0).contiguous()  # (parents, out, in, children)

    def __call__(self, target: Tensor, normaliser: str) -> Tensor:
        matrices = self.weight.flatten(2)
        wanted = (target.transpose(0, 1) @ matrices).unflatten(2, self.weight.shape[2:])
        couplings = normalise((wanted * self.poses).sum(2), normaliser, dim=0)
        shares = (couplings.unsqueeze(2) * self.poses).flatten(2)
        return (shares @ matrices.transpose(1, 2)).transpose(0, 1)

    def total(self) -> Tensor:
        """Sum the votes as they are."""
        sums = self.poses.flatten(1) @ self.weight.flatten(2).flatten(0, 1).t()
        return sums.unflatten(1, self.weight.shape[:2])


def differentiable_gradients(
    poses: Tensor, weight: Tensor, operands: Tensor, upstream: Tensor, normaliser: str
) -> tuple[Tensor, ...]:
    """Return du, dW and dV of a fused pass, for when they must themselves be differentiable."""

    def sum_votes(poses: Tensor, weight: Tensor, operands: Tensor) -> Tensor:
        sweep = TorchSweep(poses.float(), weight.float())
        return sweep(operands[0], normaliser) if len(operands) else sweep.total()

    return torch.func.vjp(sum_votes, poses, weight, operands)[1](upstream)
