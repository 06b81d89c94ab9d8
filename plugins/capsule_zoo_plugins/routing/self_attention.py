import torch
from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, Routing, RoutingShape, Sweep


class SelfAttentionRouting(Routing):
    """One pass in which each vote attends to all the votes for the same parent.

    ``c_ij = softmax_j(<u_ij, sum_k u_kj> / sqrt(D)) + theta_ij`` and
    ``v_j = squash(sum_i c_ij u_ij)``. ``theta`` is learned, and added after the softmax. Mazzia,
    Salvetti and Chiaberge (2021), arXiv:2101.12491.
    """

    default_squash = "efficient"

    def __init__(self, shape: RoutingShape, squash: nn.Module) -> None:
        super().__init__(shape, squash)
        self.priors = nn.Parameter(torch.zeros(self.shape.in_capsules, self.shape.out_capsules))

    def init_weight(self, weight: Tensor) -> None:
        # He-normal with the fan-in that the authors' code has: 0.04 for their class layer.
        fan_in = self.shape.in_capsules * self.shape.out_capsules * weight.shape[-1]
        weight.normal_(std=(2 / fan_in) ** 0.5)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        target = votes.sum(dim=1) / self.shape.out_dim**0.5
        attention = compete(einsum(votes, target, "b i j d, b j d -> b i j"))
        couplings = (attention + self.priors).to(votes.dtype)
        pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        target = sweep(None) * (self.shape.out_capsules / self.shape.out_dim**0.5)
        return Routed.from_pose(self.squash(sweep(target) + sweep.fixed(self.priors)))
