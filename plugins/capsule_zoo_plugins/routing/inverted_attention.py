from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo_plugins.routing._iterative import IterativeRouting


class InvertedAttentionRouting(IterativeRouting):
    """Attention in which parents compete for children, with layer norm as the squash.

    From ``c_ij = 1 / M``, each pass sets ``v_j = layer_norm(sum_i c_ij u_ij)`` and then
    ``c_ij = softmax_j(<u_ij, v_j> / sqrt(D))``. Lengths say nothing, so a model reads its classes
    from the poses. Tsai et al. (2020), arXiv:2002.04764. Layers are routed one after another
    here; the paper also updates them all together.
    """

    default_squash = "layer-norm"
    default_loss = "cross-entropy"

    def __init__(self, shape: RoutingShape, squash: nn.Module, *, iterations: int = 2) -> None:
        super().__init__(shape, squash, iterations=iterations)
        self.scale = self.shape.out_dim**-0.5

    def init_weight(self, weight: Tensor) -> None:
        variance = self.shape.out_capsules / (self.shape.in_capsules * weight.shape[-1])
        weight.normal_(std=variance**0.5)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        logits = votes.new_zeros(votes.shape[:3])
        for remaining in reversed(range(self.iterations)):
            couplings = compete(logits)
            pose = self.squash(einsum(couplings, votes, "b i j, b i j d -> b j d"))
            if remaining:
                logits = einsum(votes, pose * self.scale, "b i j d, b j d -> b i j")
        return Routed.from_pose(pose, couplings)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        pose = self.squash(sweep(None))
        for _ in range(self.iterations - 1):
            pose = self.squash(sweep(pose * self.scale))
        return Routed.from_pose(pose)
