"""What a pass of the Gaussian sweep takes and gives, and that pass in plain torch."""

from typing import NamedTuple

from torch import Tensor

from capsule_zoo.kernels.votes import Votes


class Pass(NamedTuple):
    """The arguments of ``Sweep.moments``, which says what they mean. Any may be missing."""

    activation: Tensor | None = None
    centre: Tensor | None = None
    precision: Tensor | None = None
    target: Tensor | None = None
    bias: Tensor | None = None
    logits: Tensor | None = None
    worth: Tensor | None = None

    @staticmethod
    def shapes(votes: Votes) -> dict[str, tuple[int, ...]]:
        rows, children, parents, out_dim = votes.sizes
        return {
            "activation": (rows, children),
            "centre": (rows, parents, out_dim),
            "precision": (rows, parents, out_dim),
            "target": (rows, parents, out_dim),
            "bias": (rows, parents),
            "logits": (rows, children, parents),
            "worth": (children, parents),
        }

    @property
    def is_uniform(self) -> bool:
        """Whether all logits are zero."""
        return not self.reads_votes and self.bias is None and self.logits is None

    @property
    def reads_votes(self) -> bool:
        """Whether the logits depend on the votes."""
        return self.precision is not None or self.target is not None


class Moments(NamedTuple):
    """Each parent's votes, summed up under the weights ``r_ij``.

    Attributes:
        mass: ``(batch, parents)``: ``sum_i r_ij``.
        mean: ``(batch, parents, out_dim)``: ``sum_i r_ij u_ij / (mass + prior)``.
        variance: Like ``mean``: ``sum_i r_ij (u_ij - mean)^2 / (mass + prior)``.
        worth: ``(batch, parents)``: ``sum_i r_ij worth_ij``; zeros if no worth was given.
    """

    mass: Tensor
    mean: Tensor
    variance: Tensor
    worth: Tensor


def moments_of(stored: Tensor, votes: Votes, given: Pass, prior: float, leak: bool) -> Moments:
    """Run a pass on stored votes: any device, any type, derivatives of any order.

    It uses products and sums, as autocast would take a matrix product down to half precision.
    """
    logits = stored.new_zeros(stored.shape[:3]) if given.logits is None else given.logits
    deviations = stored if given.centre is None else stored - given.centre[:, None]
    if given.bias is not None:
        logits = logits + given.bias[:, None]
    if given.target is not None:
        logits = logits + (deviations * given.target[:, None]).sum(dim=-1)
    if given.precision is not None:
        logits = logits - 0.5 * (deviations.square() * given.precision[:, None]).sum(dim=-1)
    weights = votes.compete(logits, leak)
    if given.activation is not None:
        weights = weights * given.activation[..., None]
    mass = weights.sum(dim=1)
    shares = (weights / (mass[:, None] + prior))[..., None]
    mean = (shares * stored).sum(dim=1)
    variance = (shares * (stored - mean[:, None]).square()).sum(dim=1)
    worth = (
        mass.new_zeros(mass.shape) if given.worth is None else (weights * given.worth).sum(dim=1)
    )
    return Moments(mass, mean, variance, worth)
