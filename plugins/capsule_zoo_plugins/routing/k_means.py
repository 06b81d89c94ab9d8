from einops import einsum
from torch import Tensor

from capsule_zoo import Capsules, Compete, Routed, Sweep
from capsule_zoo.functional import Curve
from capsule_zoo_plugins.routing._iterative import IterativeRouting

_direction = Curve("constant")


class KMeansRouting(IterativeRouting):
    """Soft k-means: parents are cluster centres, and votes join those that they point along.

    From ``s_j = sum_i u_ij / M``, each pass sets ``c_ij = softmax_j(<u_ij, s_j / |s_j|>)`` and
    ``s_j = sum_i c_ij u_ij``. Only the last ``s_j`` is squashed. Ren and Lu (2018),
    arXiv:1810.09177. The steps agree with public code for the method, but have not been checked
    against the paper's text.

    Args:
        iterations: The number of passes after the uniform start.
    """

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        couplings = compete(votes.new_zeros(votes.shape[:3]))
        centre = einsum(couplings, votes, "b i j, b i j d -> b j d")
        for _ in range(self.iterations):
            couplings = compete(einsum(votes, _direction(centre), "b i j d, b j d -> b i j"))
            centre = einsum(couplings, votes, "b i j, b i j d -> b j d")
        return Routed.from_pose(self.squash(centre), couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        return Routed(*sweep.iterate(self.squash, self.iterations + 1, guide=_direction))
