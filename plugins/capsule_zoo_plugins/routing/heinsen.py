from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo.functional import widened
from capsule_zoo_plugins.routing._gaussians import fit
from capsule_zoo_plugins.routing._iterative import IterativeRouting

_EPSILON = 1e-5


class HeinsenRouting(IterativeRouting):
    """Gaussian parents whose activation weighs the data that they use against what they ignore.

    Votes gain a learned bias. With ``U_ij = a_i c_ij``, each pass sets
    ``a_j = sigmoid(sum_i beta_use_ij U_ij - beta_ignore_ij (a_i - U_ij))`` and fits ``mu_j`` and
    ``var_j`` under the weights ``U_ij``. Couplings are updated as in ``em``, and the pose is
    ``mu_j``. Heinsen (2019), arXiv:1911.00792.
    """

    default_squash = None
    default_loss = "cross-entropy"

    def __init__(self, shape: RoutingShape, squash: nn.Module, *, iterations: int = 3) -> None:
        super().__init__(shape, squash, iterations=iterations)
        children, _, parents, out_dim = self.shape
        self.beta_use = nn.Parameter(torch.zeros(children, parents))
        self.beta_ignore = nn.Parameter(torch.zeros(children, parents))
        self.vote_bias = nn.Parameter(torch.zeros(children, parents, out_dim))

    def init_weight(self, weight: Tensor) -> None:
        weight.normal_(std=1 / weight.shape[-1])

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        wide = widened(votes).contiguous() + self.vote_bias
        present = widened(inputs.activation)[..., None]
        couplings = compete(wide.new_zeros(wide.shape[:3]))
        for remaining in reversed(range(self.iterations)):
            used = couplings * present
            logits = (self.beta_use * used - self.beta_ignore * (present - used)).sum(dim=1)
            gaussians = fit(wide, used / (used.sum(dim=1, keepdim=True) + _EPSILON), _EPSILON)
            if remaining:
                couplings = compete(F.logsigmoid(logits)[:, None] + gaussians.log_density())
        results = gaussians.mean, logits.sigmoid(), couplings, logits
        pose, activation, couplings, logits = (result.to(votes.dtype) for result in results)
        return Routed(pose, activation, couplings, logits)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        sweep, present = sweep.shifted(self.vote_bias), widened(inputs.activation)
        gaussians: dict[str, Any] = {}
        # What ignoring every child would cost. Using one is worth its own beta and that cost.
        worth = self.beta_use + self.beta_ignore
        cost = (present[:, None] * self.beta_ignore.t().contiguous()).sum(dim=-1)
        for remaining in reversed(range(self.iterations)):
            found = sweep.moments(present, **gaussians, worth=worth, prior=_EPSILON)
            logits = found.worth - cost
            if remaining:
                variance = found.variance + _EPSILON
                bias = F.logsigmoid(logits) - 0.5 * variance.log().sum(dim=-1)
                gaussians = {"centre": found.mean, "precision": variance.reciprocal(), "bias": bias}
        return Routed(found.mean, logits.sigmoid(), logits=logits)
