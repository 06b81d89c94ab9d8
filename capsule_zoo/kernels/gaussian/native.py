"""The C kernels of ``csrc/``, on tensors. ``operators.py`` says what they compute."""

from collections.abc import Mapping

from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels import buffers, native
from capsule_zoo.kernels.gaussian.definition import Pass
from capsule_zoo.kernels.gaussian.sizes import couplings_size, term_size
from capsule_zoo.kernels.votes import Votes

_extension, _, missing = native.load_extension("capsule_zoo.kernels.gaussian")

Arrays = Mapping[str, Tensor | None]

_MOMENTS = ("mass", "mean", "variance", "total_worth")


def forward(votes: Votes, given: Pass, prior: float, leak: bool) -> list[Tensor]:
    rows, _, parents, out_dim = votes.sizes
    each, wide = (rows, parents), (rows, parents, out_dim)
    shapes = each, wide, wide, each, (couplings_size(votes, given),)
    kept = [buffers.empty(shape) for shape in shapes]
    _run("forward", votes, given._asdict() | _name_kept(kept), prior, leak)
    return kept


def backward(
    votes: Votes, given: Pass, prior: float, kept: list[Tensor], upstream: list[Tensor]
) -> list[Tensor]:
    found = [buffers.empty((0,) if field is None else field.shape) for field in given]
    terms = buffers.empty((1 + given.reads_votes, term_size(votes)))
    named = zip((*Pass._fields, *_MOMENTS), (*found, *upstream), strict=True)
    gradients = {f"d_{name}": gradient for name, gradient in named}
    arrays = given._asdict() | _name_kept(kept) | gradients | {"terms": terms}
    _run("backward", votes, arrays, prior)
    return [*found, terms]


def gradients(votes: Votes, terms: list[Tensor]) -> list[Tensor]:
    found = [buffers.empty((0,) if part is None else part.shape) for part in votes[:3]]
    arrays = dict(zip(("d_poses", "d_weight", "d_shift"), found, strict=True))
    singles = [term for several in terms for term in several.contiguous()]
    _run("gradients", votes, arrays | {f"term_{n}": term for n, term in enumerate(singles)})
    return found


def _name_kept(kept: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip((*_MOMENTS, "couplings"), kept, strict=True))


def _run(kernel: str, votes: Votes, arrays: Arrays, prior: float = 1, leak: bool = False) -> None:
    if _extension is None:
        raise InputError(f"The native backend cannot run: {missing}.")
    poses, weight, shift, windows, across = votes
    batch, (_, children, parents, out_dim) = poses.shape[0], votes.sizes
    positions, taps = (1, 1) if windows is None else windows.shape
    types = children // taps
    grid = batch, positions, taps, types, poses.shape[1] // types
    side = weight.shape[3] if votes.is_matrix else 1
    inputs = {"poses": poses, "weight": weight, "shift": shift, "windows": windows}
    # This keeps any converted copy alive during the call. Outputs are never copied.
    plain = {name: _plain(x) for name, x in {**inputs, **arrays}.items() if x is not None}
    getattr(_extension, kernel)(
        (native.instruction_set(), native.threads(), native.thread_pool),
        (*grid, parents, poses.shape[2], out_dim, side),
        (prior, leak, across),
        {name: (x.data_ptr(), x.nbytes) for name, x in plain.items() if x.numel()},
    )


def _plain(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        raise InputError(f"The native backend runs on the CPU, and was given {tensor.device}.")
    return (
        tensor
        if tensor.is_contiguous() and not tensor.is_neg()
        else tensor.resolve_neg().contiguous()
    )
