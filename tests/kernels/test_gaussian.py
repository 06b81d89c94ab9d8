"""The Gaussian sweep on every backend, against its formulas written as loops over windows."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.kernels.gaussian.definition import Pass
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers.windows import Windows

CPU = torch.device("cpu")


def draw_votes(batch, types, parents, in_dim, out_dim, *, kernel=0, matrix=False, shift=False):
    """Return float64 votes. ``kernel`` is the side of a window on a 4x3 grid, or 0 for none."""
    windows = Windows(kernel, 1, 0, 1).find_cells((4, 3), CPU) if kernel else None
    children, cells = (types * kernel**2, 12) if kernel else (types, 1)
    side = round(in_dim**0.5)
    transform = (side, side) if matrix else (out_dim, in_dim)
    shapes = (batch, types * cells, in_dim), (children, parents, *transform)
    poses, weight = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    offsets = torch.randn(children, parents, out_dim, dtype=torch.float64) if shift else None
    return Votes(poses, weight / transform[1] ** 0.5, offsets, windows)


def draw_pass(votes, names):
    shapes = Pass.shapes(votes)
    drawn = {name: 0.5 * torch.randn(shapes[name], dtype=torch.float64) for name in names}
    return {n: x.abs() if n in ("activation", "precision") else x for n, x in drawn.items()}


def by_definition(votes, given, prior, leak):
    """Shares nothing with the product: votes by loops, and competition by a table of children."""
    poses, weight, shift, windows, across = votes
    rows, children, _, _ = votes.sizes
    windows = torch.zeros(1, 1, dtype=torch.long) if windows is None else windows
    types = children // windows.shape[1]
    cells = poses.shape[1] // types
    seen = torch.tensor(
        [[t * cells + c for c in row for t in range(types)] for row in windows.tolist()]
    )
    u = poses[:, seen].flatten(0, 1)
    if weight.shape[-1] == poses.shape[-1]:
        stored = (weight @ u[:, :, None, :, None])[..., 0]
    else:
        stored = (u.unflatten(2, weight.shape[2:])[:, :, None] @ weight).flatten(3)
    stored = stored if shift is None else stored + shift
    full = {name: torch.zeros(shape).double() for name, shape in Pass.shapes(votes).items()}
    full |= {"activation": torch.ones(rows, children).double()} | given
    e = stored - full["centre"][:, None]
    quadratic = (e * (full["target"][:, None] - full["precision"][:, None] * e / 2)).sum(-1)
    odds = (full["logits"] + full["bias"][:, None] + quadratic).exp()
    totals = odds.sum(2)
    if across:
        same = (seen.flatten()[:, None] == seen.flatten()).double()
        totals = (totals.view(len(poses), -1) @ same).view(rows, children)
    r = odds * (full["activation"] / (totals + leak))[..., None]
    mass = r.sum(1)
    mean = (r[..., None] * stored).sum(1) / (mass[..., None] + prior)
    variance = (r[..., None] * (stored - mean[:, None]) ** 2).sum(1) / (mass[..., None] + prior)
    return mass, mean, variance, (r * full["worth"]).sum(1)


def compare(backend, votes, passes, prior=1e-3, leak=False):
    """Run several passes on the same votes, and compare all results and gradients."""

    def run(dtype, device, start):
        def leaf(x):
            return None if x is None else x.to(device, dtype, copy=True).requires_grad_()

        windows = None if votes.windows is None else votes.windows.to(device)
        own = Votes(*map(leaf, votes[:3]), windows, votes.across)
        own_passes = [{name: leaf(x) for name, x in each.items()} for each in passes]
        one_pass = start(own)
        results = [x for each in own_passes for x in one_pass(each)]
        leaves = [x for x in own[:3] if x is not None] + [x for p in own_passes for x in p.values()]
        total = sum(
            (x.flatten() * torch.arange(n, n + x.numel(), device=device).cos()).sum()
            for n, x in enumerate(results)
        )
        found = torch.autograd.grad(total, leaves, materialize_grads=True)
        return [x.detach().cpu().double() for x in (*results, *found)]

    def on_backend(own):
        sweep = cz.Sweep.over(own, backend.name)
        return lambda each: sweep.moments(**each, prior=prior, leak=leak)

    actual = run(torch.float32, backend.device, on_backend)
    expected = run(
        torch.float64, CPU, lambda own: lambda each: by_definition(own, each, prior, leak)
    )
    for n, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5 * wanted.numel() ** 0.5, n


EM = ("activation", "centre", "precision", "bias")


@pytest.mark.parametrize(
    ("sizes", "options", "across"),
    [
        ((35, 37, 5, 8, 16), {}, False),
        ((3, 21, 3, 5, 13), {"shift": True}, False),
        ((1, 1, 1, 1, 1), {}, False),
        ((2, 3, 2, 19, 2), {"kernel": 2}, True),
        ((7, 5, 3, 16, 16), {"kernel": 2, "matrix": True}, True),
        ((9, 2, 4, 16, 16), {"kernel": 3, "matrix": True, "shift": True}, False),
        ((4, 3, 2, 9, 9), {"kernel": 1, "matrix": True}, True),
    ],
)
def test_three_passes_match_the_definition(backend, sizes, options, across):
    votes = draw_votes(*sizes, **options)._replace(across=across)
    names = [("activation",), EM, Pass._fields]
    compare(backend, votes, [draw_pass(votes, each) for each in names])


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (19, 6, 5, 9, 10))),
    kernel=st.integers(0, 2),
    names=st.sets(st.sampled_from(Pass._fields)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    prior=st.sampled_from([1e-3, 1.0]),
)
def test_any_arguments_may_be_left_out(backend, sizes, kernel, names, flags, prior):
    shift, across, leak = flags
    votes = draw_votes(*sizes, kernel=kernel, shift=shift)._replace(across=across and kernel > 0)
    compare(backend, votes, [draw_pass(votes, sorted(names))], prior, leak)


def test_a_small_window(backend):
    """Quick even in Triton's interpreter."""
    votes = draw_votes(2, 1, 3, 4, 4, kernel=2, matrix=True, shift=True)._replace(across=True)
    compare(backend, votes, [draw_pass(votes, ()), draw_pass(votes, Pass._fields)])


def test_more_passes_than_slots(backend):
    votes = draw_votes(3, 4, 2, 3, 5)
    compare(backend, votes, [draw_pass(votes, EM if n % 3 else ()) for n in range(14)])


@pytest.mark.parametrize("threads", [1, 3])
def test_work_that_is_shared_among_threads(backend, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        dense = draw_votes(17, 70, 7, 8, 12, shift=True)
        compare(backend, dense, [draw_pass(dense, ()), draw_pass(dense, Pass._fields)])
        conv = draw_votes(6, 11, 5, 16, 16, kernel=2, matrix=True)._replace(across=True)
        compare(backend, conv, [draw_pass(conv, ("activation",)), draw_pass(conv, EM)])
    finally:
        torch.set_num_threads(before)


def test_a_small_variance_survives_a_large_mean(backend):
    poses = (1000 + 0.1 * torch.randn(2, 50, 1)).to(backend.device)
    found = cz.Sweep(poses, poses.new_ones(50, 1, 1, 1), backend.name).moments(prior=1e-20)
    expected = poses.double().var(dim=1, correction=0)
    torch.testing.assert_close(found.variance[:, 0].double(), expected, rtol=1e-3, atol=0)


def test_a_parent_that_wins_nothing_is_zero_with_finite_gradients(backend):
    poses, weight = (
        x.float().to(backend.device).requires_grad_() for x in draw_votes(3, 9, 2, 4, 4)[:2]
    )
    bias = torch.tensor([0, -torch.inf], device=backend.device).expand(3, 2)
    found = cz.Sweep(poses, weight, backend.name).moments(bias=bias)
    assert not any(x[:, 1].any() for x in found)
    gradients = torch.autograd.grad(found.mean.sum() + found.variance.sum(), [poses, weight])
    assert all(x.isfinite().all() for x in gradients)


def test_nan_spoils_its_own_sample_alone(backend):
    votes = draw_votes(3, 2, 2, 4, 4, kernel=2)
    poses, weight = (x.float().to(backend.device) for x in votes[:2])
    poses[2, 4, 0] = torch.nan
    votes = Votes(poses, weight, None, votes.windows.to(backend.device), True)
    found = cz.Sweep.over(votes, backend.name).moments(precision=poses.new_ones(18, 2, 4))
    for x in found[:3]:
        assert x[:12].isfinite().all()
        assert x[12].isnan().all()


def test_gradients_can_be_differentiated_and_batched(backend):
    votes = draw_votes(3, 4, 2, 3, 5)
    drawn = draw_pass(votes, EM)

    def run(name, dtype, device):
        poses, weight = (x.to(device, dtype, copy=True).requires_grad_() for x in votes[:2])
        sweep, own = cz.Sweep(poses, weight, name), {n: x.to(poses) for n, x in drawn.items()}
        mean = sweep.moments(**own | {"centre": sweep.moments().mean}).mean
        several = torch.arange(2 * mean.numel()).cos().to(mean).view(2, *mean.shape)
        options = {"is_grads_batched": True, "retain_graph": True}
        (batched,) = torch.autograd.grad(mean, poses, several, **options)
        (first,) = torch.autograd.grad(mean.square().sum(), poses, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), weight)
        return [x.cpu().double() for x in (batched, second)]

    actual = run(backend.name, torch.float32, backend.device)
    torch.testing.assert_close(actual, run("torch", torch.float64, CPU), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sweep: sweep.moments(torch.ones(3, 2)), r"activation is \(3, 2\).*\(3, 4\)"),
        (lambda sweep: sweep.moments(bias=torch.ones(3, 2, device="meta")), "bias is on meta"),
        (lambda sweep: sweep.moments(prior=0), "prior must be"),
        (lambda sweep: sweep.shifted(torch.ones(4, 5)), r"= \(4, 2, 5\)"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, message):
    with pytest.raises(cz.InputError, match=message):
        call(cz.Sweep(*draw_votes(3, 4, 2, 3, 5)[:2], "torch"))
