from einops import einsum
from torch import Tensor

from capsule_zoo import Capsules, Compete, Routed, Sweep
from capsule_zoo_plugins.routing._iterative import IterativeRouting


class SigmoidRouting(IterativeRouting):
    """Routing by agreement in which a child weighs each parent on its own, through a sigmoid.

    As ``dynamic``, but ``c_ij = sigmoid(b_ij)``: couplings start at 0.5 and do not sum to 1. Jia
    and Huang (2020), doi:10.3390/app10030884, route with a sigmoid in DE-CapsNet; only their
    abstract has been checked, and their steps may differ from these.
    """

    def init_weight(self, weight: Tensor) -> None:
        # Couplings start at 1/2 and not 1/M.
        super().init_weight(weight)
        weight.mul_(2 / self.shape.out_capsules)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        logits = votes.new_zeros(votes.shape[:3])
        for remaining in reversed(range(self.iterations)):
            couplings = logits.sigmoid()
            pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
            if remaining:
                logits = logits + einsum(votes, pose, "b i j d, b j d -> b i j")
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        return Routed(*sweep.iterate(self.squash, self.iterations, normaliser="sigmoid"))
