from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Capsules, Compete, Routed, RoutingShape, Sweep
from capsule_zoo.functional import widened
from capsule_zoo_plugins.routing._gaussians import fit
from capsule_zoo_plugins.routing._iterative import IterativeRouting

_LEAST_MASS = 1e-7


class EMRouting(IterativeRouting):
    """Each parent is a Gaussian fitted to its votes, and is active if they cluster tightly.

    Each pass fits ``mu_j`` and ``var_j`` under the weights ``r_ij = c_ij a_i``, of total ``m_j``,
    and sets ``a_j = sigmoid(lambda_t (beta_a - rho m_j sum_h (beta_u + ln(var_jh) / 2)))``. The
    next has ``c_ij = softmax_j(ln a_j + ln N(u_ij; mu_j, var_j))``. The pose is ``mu_j``. Hinton,
    Sabour and Frosst (2018), Matrix Capsules with EM Routing, with the safeguards of Gritzman
    (2019), arXiv:1907.00652.

    Args:
        inverse_temperature: ``lambda_t`` is this times ``1 - 0.95^t`` on pass ``t``.
        variance_floor: Added to each variance, or a parent with one child would have none. A
            layer with only a few children per parent needs about 0.5, or each parent shrinks
            onto a single vote and training stalls.
        data_per_parent: Scale the cost by ``rho = data_per_parent * M / N``, so that one inverse
            temperature suits layers of any size. None gives the paper's ``rho = 1``.
    """

    default_squash = None
    default_loss = "spread"
    competition = "positions"

    def __init__(
        self,
        shape: RoutingShape,
        squash: nn.Module,
        *,
        iterations: int = 3,
        inverse_temperature: float = 0.01,
        variance_floor: float = 5e-4,
        data_per_parent: float | None = 100.0,
    ) -> None:
        super().__init__(shape, squash, iterations=iterations)
        children, _, parents, _ = self.shape
        self.inverse_temperature, self.variance_floor = inverse_temperature, variance_floor
        self.data_per_parent = data_per_parent
        self.cost_scale = 1.0 if data_per_parent is None else data_per_parent * parents / children
        for name in ("inverse_temperature", "variance_floor", "data_per_parent"):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)}.")
        self.beta_u = nn.Parameter(torch.zeros(parents))
        self.beta_a = nn.Parameter(torch.zeros(parents))

    def init_weight(self, weight: Tensor) -> None:
        # Variances near 1 cost nothing, so parents start near an activation of one half.
        weight.normal_()

    def forward(self, votes: Tensor, inputs: Capsules, compete: Compete) -> Routed:
        wide, present = widened(votes).contiguous(), widened(inputs.activation)[..., None]
        couplings = compete(wide.new_zeros(wide.shape[:3]))
        for step in range(1, self.iterations + 1):
            assigned = couplings * present
            mass = assigned.sum(dim=1) + _LEAST_MASS
            gaussians = fit(wide, assigned / mass[:, None], self.variance_floor)
            logits = self._find_logits(mass, gaussians.variance.log().sum(dim=-1), step)
            if step < self.iterations:
                couplings = compete(F.logsigmoid(logits)[:, None] + gaussians.log_density())
        results = gaussians.mean, logits.sigmoid(), couplings, logits
        pose, activation, couplings, logits = (result.to(votes.dtype) for result in results)
        return Routed(pose, activation, couplings, logits)

    def route(self, sweep: Sweep, inputs: Capsules) -> Routed:
        present = inputs.activation
        gaussians: dict[str, Any] = {}
        for step in range(1, self.iterations + 1):
            found = sweep.moments(present, **gaussians, prior=_LEAST_MASS)
            variance = found.variance + self.variance_floor
            log_volume = variance.log().sum(dim=-1)
            logits = self._find_logits(found.mass + _LEAST_MASS, log_volume, step)
            if step < self.iterations:
                bias = F.logsigmoid(logits) - 0.5 * log_volume
                gaussians = {"centre": found.mean, "precision": variance.reciprocal(), "bias": bias}
        return Routed(found.mean, logits.sigmoid(), logits=logits)

    def _find_logits(self, mass: Tensor, log_volume: Tensor, step: int) -> Tensor:
        per_datum = self.shape.out_dim * self.beta_u + 0.5 * log_volume
        sharpness = self.inverse_temperature * (1 - 0.95**step)
        return sharpness * (self.beta_a - self.cost_scale * mass * per_datum)
