from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo.functional import normalise
from capsule_zoo_plugins.routing._iterative import IterativeRouting


class MaxMinRouting(IterativeRouting):
    """Routing by agreement that stretches each child's logits over a fixed range of couplings.

    As ``dynamic``, but ``c_ij = 1`` on the first pass, and afterwards
    ``c_ij = lower + (upper - lower) (b_ij - min_k b_ik) / (max_k b_ik - min_k b_ik)``, or ``upper``
    where a child's logits are all equal. Zhao et al. (2019), arXiv:1903.09662. The abstract
    describes this normalisation; the first pass and the default bounds have not been checked
    against the paper's text.

    Args:
        lower: The coupling of a child to the parent that it agrees with least.
        upper: The coupling to the parent that it agrees with most.
    """

    def __init__(
        self,
        shape: RoutingShape,
        squash: nn.Module,
        *,
        iterations: int = 3,
        lower: float = 0.0,
        upper: float = 1.0,
    ) -> None:
        super().__init__(shape, squash, iterations=iterations)
        if not 0 <= lower < upper:
            raise ValueError(f"it needs 0 <= lower < upper, got {lower} and {upper}.")
        self.lower, self.upper = lower, upper

    def init_weight(self, weight: Tensor) -> None:
        # Couplings start at 1 and not 1/M.
        super().init_weight(weight)
        weight.div_(self.shape.out_capsules)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        logits, couplings = votes.new_zeros(votes.shape[:3]), votes.new_ones(votes.shape[:3])
        pose = self.squash(votes.sum(dim=1))
        for _ in range(self.iterations - 1):
            logits = logits + einsum(votes, pose, "b i j d, b j d -> b i j")
            couplings = self.lower + (self.upper - self.lower) * normalise(logits, "max-min")
            pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        if (self.lower, self.upper) == (0, 1):
            return Routed(*sweep.iterate(self.squash, self.iterations, normaliser="max-min"))
        total = sweep(None, normaliser="max-min")
        pose = target = self.squash(total)
        for _ in range(self.iterations - 1):
            stretched = sweep(target, normaliser="max-min")
            pose = self.squash(self.lower * total + (self.upper - self.lower) * stretched)
            target = target + pose
        return Routed.from_pose(pose)
