"""What a routing's ``route`` method is given."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.gaussian.definition import Moments, Pass
from capsule_zoo.kernels.gaussian.sweep import GaussianSweep
from capsule_zoo.kernels.linear_sweep import LinearSweep, kernel_dtype
from capsule_zoo.kernels.normalisers import check_normaliser
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.kernels.whole import Passes

_PRIOR = 1e-7


class Sweep:
    """Weighted sums of one forward call's votes, computed without storing the votes.

    ``poses`` is (batch, children, in_dim), ``weight`` (children, parents, out_dim, in_dim), and
    ``backend`` one of ``torch``, ``native`` and ``triton``. Every sum is (batch, parents, out_dim).
    In a convolutional layer, each position of a sample counts as one of the batch.
    """

    def __init__(self, poses: Tensor, weight: Tensor, backend: str) -> None:
        if backend not in ("torch", "native", "triton"):
            raise InputError(f"A sweep runs on torch, native or triton, not on '{backend}'.")
        if weight.dim() != 4 or poses.shape[1:] != weight.shape[::3]:
            raise InputError(
                f"Poses {tuple(poses.shape)} and weights {tuple(weight.shape)} do not fit. "
                "Give (batch, children, in_dim) and (children, parents, out_dim, in_dim)."
            )
        if backend != "torch":
            kernel_dtype(backend, torch.promote_types(poses.dtype, weight.dtype), poses.device)
        self._start(Votes(poses, weight), backend)

    @staticmethod
    def over(votes: Votes, backend: str) -> "Sweep":
        """Return the sweep of a layer, whose votes may come from matrices and windows."""
        sweep = object.__new__(Sweep)
        sweep._start(votes, backend)
        return sweep

    def _start(self, votes: Votes, backend: str) -> None:
        self._votes, self._backend = votes, backend
        self._linear: LinearSweep | None = None
        self._gaussian: GaussianSweep | None = None

    def __call__(self, target: Tensor | None, *, normaliser: str = "softmax") -> Tensor:
        """Sum the votes under couplings made from the logits ``<vote, target>``.

        ``target`` is (batch, parents, out_dim), and None makes every logit zero. ``normaliser`` is
        ``softmax``, ``leaky``, ``sigmoid`` or ``max-min``.
        """
        if not self._needs_moments(normaliser):
            return self._linear_sweep()(target, normaliser=normaliser)
        found = self.moments(target=target, leak=normaliser == "leaky")
        return (found.mean * (found.mass[..., None] + _PRIOR)).to(self._votes.dtype)

    def iterate(
        self,
        squash: Callable[[Tensor], Tensor],
        passes: int,
        *,
        normaliser: str = "softmax",
        bias: Tensor | None = None,
        guide: Callable[[Tensor], Tensor] | None = None,
        held: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Route by agreement, and return the parents' poses and lengths.

        Each pass sums the votes, adds ``bias``, (parents, out_dim), and squashes that total. Its
        target is the sum of all earlier results or, given a ``guide``, ``guide(previous total)``.
        ``held`` is for the last pass. Where the squash and the guide declare their curves, the
        native backend does all this in one call.
        """
        check_normaliser(normaliser)
        if passes < 1:
            raise InputError(f"A routing needs at least 1 pass, but got {passes}.")
        plan, found = Passes(squash, passes, normaliser, bias, guide), None
        holds = held and torch.is_grad_enabled()
        if self._backend == "native" and not holds and not self._needs_moments(normaliser):
            found = plan.run_at_once(self._votes)
        return plan.run(self, self.held if held else self) if found is None else found

    def fixed(self, couplings: Tensor) -> Tensor:
        """Sum the votes under couplings (children, parents) that all samples share."""
        return self._linear_sweep().fixed(couplings)

    def held(self, target: Tensor | None, *, normaliser: str = "softmax") -> Tensor:
        """Return what a call does, but with couplings that are constants to the backward pass."""
        if target is None or not torch.is_grad_enabled():
            return self(target, normaliser=normaliser)
        poses, weight, _, windows, across = self._votes.as_products()
        _, _, out_dim, in_dim = weight.shape
        # Each vote becomes [its detached copy; itself], and only the first half meets the target.
        halves = [F.pad(weight.detach(), (0, in_dim)), F.pad(weight, (in_dim, 0))]
        poses, weight = torch.cat([poses.detach(), poses], 2), torch.cat(halves, 2)
        # Weights of four times the size may not fit in a GPU's registers.
        backend = "torch" if self._backend == "triton" else self._backend
        doubled = Sweep.over(Votes(poses, weight, None, windows, across), backend)
        return doubled(F.pad(target.detach(), (0, out_dim)), normaliser=normaliser)[..., out_dim:]

    def moments(
        self,
        activation: Tensor | None = None,
        *,
        centre: Tensor | None = None,
        precision: Tensor | None = None,
        target: Tensor | None = None,
        bias: Tensor | None = None,
        logits: Tensor | None = None,
        worth: Tensor | None = None,
        prior: float = _PRIOR,
        leak: bool = False,
    ) -> Moments:
        """Fit a diagonal Gaussian to each parent's votes, under couplings that may come from one.

        With ``e_ij = u_ij - centre_j``, the votes are weighed by ``r_ij = activation_i *
        compete(logits_ij + bias_j + <target_j, e_ij> - <precision_j, e_ij^2> / 2)``. What is left
        out counts as 0, and the activation as 1. The results are in at least float32.

        Args:
            activation: (batch, children).
            centre: (batch, parents, out_dim), as are ``precision`` and ``target``.
            bias: (batch, parents).
            logits: (batch, children, parents).
            worth: (children, parents), a number to add up under the same weights.
            prior: Added to the mass before it divides, which draws a light parent's mean to zero.
            leak: As in ``Compete``.
        """
        if self._gaussian is None:
            self._gaussian = GaussianSweep(self._votes, self._backend)
        given = Pass(activation, centre, precision, target, bias, logits, worth)
        return self._gaussian(given, prior, leak)

    def shifted(self, shift: Tensor) -> "Sweep":
        """Return the sweep of these votes plus ``shift``, (children, parents, out_dim)."""
        poses, weight, earlier, windows, across = self._votes
        if shift.shape != self._votes.sizes[1:]:
            raise InputError(
                f"The sweep's shift is {tuple(shift.shape)}. "
                f"Give one of shape (children, parents, out_dim) = {self._votes.sizes[1:]}."
            )
        total = shift if earlier is None else earlier + shift
        return Sweep.over(Votes(poses, weight, total, windows, across), self._backend)

    def _needs_moments(self, normaliser: str) -> bool:
        """Only the Gaussian kernels let positions compete, and multiply matrices as such."""
        is_special = self._votes.across or (self._votes.is_matrix and self._backend == "native")
        return is_special and normaliser in ("softmax", "leaky")

    def _linear_sweep(self) -> LinearSweep:
        if self._linear is None:
            votes = self._votes.as_products()
            self._linear = LinearSweep(votes.unfold(votes.poses), votes.weight, self._backend)
        return self._linear
