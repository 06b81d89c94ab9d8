"""How many floats the Gaussian kernels hand from one to the next."""

from capsule_zoo.kernels.gaussian.definition import Pass
from capsule_zoo.kernels.votes import Votes

_ROW_STEP = 16  # the widest vector


def couplings_size(votes: Votes, given: Pass) -> int:
    """A number per (row, child), and unless the pass is uniform one more per parent."""
    _, children, parents, _ = votes.sizes
    return padded_rows(votes) * children * (1 if given.is_uniform else 1 + parents)


def term_size(votes: Votes) -> int:
    _, children, parents, out_dim = votes.sizes
    return padded_rows(votes) * parents * (children + 2 * out_dim)


def padded_rows(votes: Votes) -> int:
    return (votes.sizes[0] + _ROW_STEP - 1) // _ROW_STEP * _ROW_STEP
