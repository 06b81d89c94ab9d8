from einops import einsum
from torch import Tensor

from capsule_zoo import Capsules, Compete, Routed, Routing, Sweep


class UniformRouting(Routing):
    """Every child splits its vote evenly among the parents: the control for any routing.

    ``v_j = squash(sum_i u_ij / M)`` for ``M`` parents, which is ``dynamic`` with one pass. See
    Paik, Kwak and Kim (2019), arXiv:1907.13327, for why it is worth comparing against.
    """

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        couplings = compete(votes.new_zeros(votes.shape[:3]))
        pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        return Routed(*sweep.iterate(self.squash, 1))
