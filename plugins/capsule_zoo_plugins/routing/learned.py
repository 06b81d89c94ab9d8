import torch
from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, Routing, RoutingShape, Sweep
from capsule_zoo.functional import normalise


class LearnedRouting(Routing):
    """Couplings are trained and ignore the input: the control for input-dependent routing.

    ``c_ij = softmax_j(theta_ij)`` and ``v_j = squash(sum_i c_ij u_ij)``. ``theta`` starts at zero,
    where this equals ``uniform``. It is this project's control, and has no published counterpart.
    """

    def __init__(self, shape: RoutingShape, squash: nn.Module) -> None:
        super().__init__(shape, squash)
        self.logits = nn.Parameter(torch.zeros(self.shape.in_capsules, self.shape.out_capsules))

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        couplings = compete(self.logits.expand(votes.shape[:3])).to(votes.dtype)
        pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        return Routed.from_pose(self.squash(sweep.fixed(normalise(self.logits))))
