import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo.functional import widened
from capsule_zoo_plugins.routing._iterative import IterativeRouting


class VariationalBayesRouting(IterativeRouting):
    """A Gaussian mixture with priors, so that a parent's variance cannot collapse.

    Each pass updates a Dirichlet posterior (expected log share ``P_j``) and diagonal
    Gaussian-Wishart posteriors (mean ``mu_j``, entropy ``H_j``) under the weights ``c_ij a_i``;
    the next couplings are the responsibilities. Then ``v_j = BN(mu_j)`` and
    ``a_j = sigmoid(BN(beta_a - beta_u - exp(P_j) H_j))``, where ``BN`` is batch norm per parent
    type without scale or shift. Ribeiro, Leontidis and Kollias (2020), Capsule Routing via
    Variational Bayes.

    Batch norm ties the samples of a training batch together. A batch of one has no statistics of
    its own, and is normalised with the running ones.
    """

    default_squash = None
    default_loss = "cross-entropy"
    competition = "positions"

    def __init__(self, shape: RoutingShape, squash: nn.Module, *, iterations: int = 3) -> None:
        super().__init__(shape, squash, iterations=iterations)
        parents = self.shape.out_capsules
        self.beta_u = nn.Parameter(torch.zeros(parents))
        self.beta_a = nn.Parameter(torch.zeros(parents))
        self.pose_norm = nn.BatchNorm1d(parents, affine=False)
        self.activation_norm = nn.BatchNorm1d(parents, affine=False)

    def init_weight(self, weight: Tensor) -> None:
        # The prior expects a precision of D + 1. Votes that spread wider are each taken by one
        # parent outright, and such couplings pass no gradient.
        weight.normal_(std=((self.shape.out_dim + 1) * weight.shape[-1]) ** -0.5)

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        wide, present = widened(votes).contiguous(), widened(inputs.activation)[..., None]
        couplings = compete(wide.new_zeros(wide.shape[:3]))
        for remaining in reversed(range(self.iterations)):
            assigned = (couplings * present)[..., None]
            strength = 1 + assigned.sum(dim=1)
            mean = (assigned * wide).sum(dim=1) / strength
            squares = (wide - mean[:, None]).square()
            posterior = _update(strength, mean, (assigned * squares).sum(dim=1))
            if remaining:
                distances = (squares * posterior.precision[:, None]).sum(dim=-1)
                couplings = compete(posterior.fitness[:, None] - 0.5 * distances)
        pose, logits = self._normalise_parents(mean, posterior)
        results = pose, logits.sigmoid(), couplings, logits
        pose, activation, couplings, logits = (result.to(votes.dtype) for result in results)
        return Routed(pose, activation, couplings, logits)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        present = inputs.activation
        gaussians: dict[str, Any] = {}
        for _ in range(self.iterations):
            found = sweep.moments(present, **gaussians, prior=1.0)
            strength = 1 + found.mass[..., None]
            posterior = _update(strength, found.mean, strength * found.variance)
            precision, fitness = posterior.precision, posterior.fitness
            gaussians = {"centre": found.mean, "precision": precision, "bias": fitness}
        pose, logits = self._normalise_parents(found.mean, posterior)
        return Routed(pose, logits.sigmoid(), logits=logits)

    def _normalise_parents(self, mean: Tensor, posterior: "_Posterior") -> tuple[Tensor, Tensor]:
        """Return the parents' poses and logits."""
        constant = self.shape.out_dim * math.log(2 * math.pi * math.e)
        entropy = 0.5 * (constant - posterior.log_precision)
        evidence = self.beta_a - self.beta_u - posterior.log_share.exp() * entropy
        return _normalised(mean, self.pose_norm), _normalised(evidence, self.activation_norm)


class _Posterior(NamedTuple):
    """Expectations, each ``(batch, parent)`` but for the precision of each dimension."""

    log_share: Tensor
    log_precision: Tensor
    precision: Tensor
    fitness: Tensor


def _update(strength: Tensor, mean: Tensor, squares: Tensor) -> _Posterior:
    """``strength`` is the mass plus 1, and ``squares`` the weighted sum of squared deviations."""
    dim = mean.shape[-1]
    freedom, axes = dim + strength, torch.arange(dim, device=mean.device, dtype=mean.dtype)
    # About the posterior mean, the prior adds just that mean's own square to the scatter.
    scatter = 1 + squares + mean.square()
    log_share = (_digamma(strength) - _digamma(strength.sum(dim=1, keepdim=True)))[..., 0]
    log_precision = (_digamma((freedom - axes) / 2) - (scatter / 2).log()).sum(dim=-1)
    fitness = log_share + 0.5 * (log_precision - dim / strength[..., 0])
    return _Posterior(log_share, log_precision, freedom / scatter, fitness)


def _normalised(values: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    assert norm.running_mean is not None
    values = values.to(norm.running_mean.dtype)
    if norm.training and values.shape[0] < 2:
        return F.batch_norm(values, norm.running_mean, norm.running_var, eps=norm.eps)
    return norm(values)


def _digamma(x: Tensor) -> Tensor:
    """The digamma function for ``x >= 1``, to 1e-12. ONNX has no operator for torch's own."""
    if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        return torch.digamma(x)
    steps = torch.arange(10, device=x.device, dtype=x.dtype)
    far = x + 10
    y = far.square().reciprocal()
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y / 240)))
    return far.log() - 0.5 / far - series - (x[..., None] + steps).reciprocal().sum(dim=-1)
