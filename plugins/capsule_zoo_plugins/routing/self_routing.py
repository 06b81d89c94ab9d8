import torch
from einops import einsum
from torch import Tensor, nn

from capsule_zoo import Capsules, Compete, Routed, Routing, RoutingShape, Sweep
from capsule_zoo.functional import widened


class SelfRouting(Routing):
    """Each child picks its parents from its own pose, in one pass, as in a mixture of experts.

    ``c_ij = softmax_j(<R_ij, u_i> + theta_ij)``, ``a_j = sum_i c_ij a_i / sum_i a_i``, and ``v_j``
    is the mean of the votes under the weights ``c_ij a_i``. Hahn, Pyeon and Kim (2019),
    Self-Routing Capsule Networks.

    Activations sum to 1 over parents, so two objects cannot both score high. They do not depend on
    the votes: the last layer's transforms learn only from a decoder.
    """

    default_squash = None
    default_loss = "cross-entropy"

    def __init__(self, shape: RoutingShape, squash: nn.Module) -> None:
        super().__init__(shape, squash)
        children, in_dim, parents, _ = self.shape
        self.router = nn.Parameter(torch.zeros(children, parents, in_dim))
        self.bias = nn.Parameter(torch.zeros(children, parents))

    def init_weight(self, weight: Tensor) -> None:
        bound = (6 / weight.shape[-1]) ** 0.5
        weight.uniform_(-bound, bound)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        choice = einsum(self.router, inputs.pose, "i j k, b i k -> b i j")
        couplings = compete(widened(choice) + self.bias)
        present = widened(inputs.activation)[..., None] + 1e-8
        shares = couplings * (present / present.sum(dim=1, keepdim=True))
        activation = shares.sum(dim=1) + 1e-12
        weights = (shares / activation[:, None]).to(votes.dtype)
        pose = einsum(weights, votes, "b i j, b i j d -> b j d")
        results = pose, activation.clamp(max=1), couplings, activation.log()
        pose, activation, couplings, logits = (result.to(votes.dtype) for result in results)
        return Routed(pose, activation, couplings, logits)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        choice = einsum(self.router, inputs.pose, "i j k, b i k -> b i j")
        present = widened(inputs.activation) + 1e-8
        shares = present / present.sum(dim=1, keepdim=True)
        found = sweep.moments(shares, logits=widened(choice) + self.bias, prior=1e-12)
        activation = found.mass + 1e-12
        return Routed(found.mean, activation.clamp(max=1), logits=activation.log())
