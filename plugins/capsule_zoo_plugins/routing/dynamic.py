import torch
from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo_plugins.routing._iterative import IterativeRouting


class DynamicRouting(IterativeRouting):
    """Routing by agreement: children favour the parents that their votes agree with.

    From ``b = 0``, each pass sets ``c_ij = softmax_j(b_ij)``, ``v_j = squash(sum_i c_ij u_ij)``
    and ``b_ij += <u_ij, v_j>``, where ``u_ij`` is the vote. Procedure 1 of Sabour, Frosst and
    Hinton (2017), arXiv:1710.09829.

    Args:
        leaky: Give each child a further logit fixed at zero, an "orphan" parent.
        bias: Add a learned vector per parent before the squash, as the authors' code does.
        detach: Pass no gradient through the couplings, as many reproductions do. The output is
            the same, and training on the fused kernels is no faster.
    """

    def __init__(
        self,
        shape: RoutingShape,
        squash: nn.Module,
        *,
        iterations: int = 3,
        leaky: bool = False,
        bias: bool = False,
        detach: bool = False,
    ) -> None:
        super().__init__(shape, squash, iterations=iterations)
        self.leaky, self.detach = leaky, detach
        parents = (self.shape.out_capsules, self.shape.out_dim)
        self.bias = nn.Parameter(torch.full(parents, 0.1)) if bias else None

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(self.iterations - 1):
            couplings = compete(logits, self.leaky)
            pose = self._parents(einsum(couplings, votes, "b i j, b i j d -> b j d"))
            logits = logits + einsum(votes, pose, "b i j d, b j d -> b i j")
        couplings = compete(logits.detach() if self.detach else logits, self.leaky)
        pose = self._parents(einsum(couplings, votes, "b i j, b i j d -> b j d"))
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        normaliser = "leaky" if self.leaky else "softmax"
        pose, activation = sweep.iterate(
            self.squash, self.iterations, normaliser=normaliser, bias=self.bias, held=self.detach
        )
        return Routed(pose, activation)

    def _parents(self, total: Tensor) -> Tensor:
        return self.squash(total if self.bias is None else total + self.bias)
