"""Every backend against float64 on stored votes, in outputs and every gradient."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from capsule_zoo import Sweep
from capsule_zoo.kernels.normalisers import NORMALISERS
from support.sweeps import INTERPRETED, assert_near, plain_sweep, problem, results

# Triton's interpreter takes a time in proportion to the children.
CHILDREN = 3 if INTERPRETED else 37


def check(backend, tensors, normaliser="softmax", tolerance=2e-5, floor=1e-2, **options):
    actual = results(tensors, backend.name, normaliser, backend.device, **options)
    assert_near(actual, results(tensors, None, normaliser, **options), tolerance, floor)


# On a GPU, each shape is compiled.
@settings(max_examples=8 if INTERPRETED or torch.cuda.is_available() else 50)
@given(
    sizes=st.tuples(
        st.integers(1, 8) | st.integers(9, 20 if INTERPRETED else 40),
        st.integers(1, CHILDREN),
        st.integers(1, 11),
        st.sampled_from([16, 8, 32]) | st.integers(1, 21),
        st.sampled_from([8, 4, 16]) | st.integers(1, 19),
    ),
    passes=st.integers(1, 2),
    plain_sums=st.integers(0, 2),
    normaliser=st.sampled_from(NORMALISERS),
)
def test_any_shape(backend, sizes, passes, plain_sums, normaliser):
    # With two parents, max-min's exact dV is zero, so errors need a scale of their own.
    check(backend, problem(*sizes, passes), normaliser, 1e-4, floor=1, plain_sums=plain_sums)


@pytest.mark.parametrize("normaliser", NORMALISERS)
@pytest.mark.parametrize(
    "sizes", [(17, CHILDREN, 5, 7, 3), (3, CHILDREN, 3, 16, 8)], ids=["ragged", "few-samples"]
)
def test_each_normaliser(backend, sizes, normaliser):
    check(backend, problem(*sizes, passes=1), normaliser)


@pytest.mark.parametrize("in_dim", [4, 8, 16])
def test_one_sample(backend, in_dim):
    check(backend, problem(1, CHILDREN, 3, 32, in_dim, passes=1))


@pytest.mark.parametrize(
    "sizes",
    [(35 if INTERPRETED else 131, 2, 3, 5, 6), (5, 2, 100, 16, 8), (35, 2, 2, 3, 2)],
    ids=["two-blocks", "many-parents", "tiny-matrices"],
)
def test_other_tilings(backend, sizes):
    check(backend, problem(*sizes, passes=1))


@pytest.mark.parametrize("passes", [0, 5])
def test_no_passes_and_more_than_share_one_backward_call(backend, passes):
    check(backend, problem(9, 1, 3, 5, 4, passes))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 5, 4), (9, 0, 3, 5, 4)], ids=["samples", "children"])
def test_empty(backend, sizes):
    check(backend, problem(*sizes))


def test_tensors_that_are_not_contiguous(backend):
    poses, weight, targets = problem(9, 3, 3, 5, 4)
    strided = torch.stack([poses, -poses], -1)[..., 0]
    permuted = weight.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0)
    check(backend, [strided, permuted, targets[:, :1].expand_as(targets)])


@pytest.mark.parametrize("normaliser", NORMALISERS)
def test_huge_logits(backend, normaliser):
    poses, weight, targets = problem(9, 2, 3, 5, 4, passes=1)
    tensors = [poses, weight, targets * 2.0**100]
    actual = results(tensors, backend.name, normaliser, backend.device)
    assert_near(actual[:1], results(tensors, None, normaliser)[:1])
    assert all(tensor.isfinite().all() for tensor in actual)


@pytest.mark.parametrize("normaliser", NORMALISERS)
@pytest.mark.parametrize("spoiled", [0, 2], ids=["pose", "target"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under Triton's interpreter
def test_nan_reaches_just_what_it_does_in_the_reference(backend, normaliser, spoiled):
    tensors = problem(3, 1, 3, 16, 4, passes=1)
    tensors[spoiled].view(3, -1)[1, 2] = math.nan
    sums, d_poses, *_ = results(tensors, backend.name, normaliser, backend.device)
    expected = results(tensors, None, normaliser)
    assert_near([sums[1:], d_poses[::2]], [expected[0][1:], expected[1][::2]])
    assert sums[1, 1].isnan().any() and not sums[:, ::2].isnan().any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_half_precision(backend, dtype, tolerance):
    if INTERPRETED and dtype == torch.bfloat16:
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    tensors = [tensor.to(dtype) for tensor in problem(9, CHILDREN, 5, 7, 3, passes=1)]
    assert results(tensors, backend.name, device=backend.device)[0].dtype == dtype
    check(backend, tensors, tolerance=tolerance)


def test_fused_sums_accumulate_in_float32(backend):
    if backend.name == "torch":
        pytest.skip("it computes in the type that it is given")
    # In float16, 2048 + 1 is 2048.
    poses = torch.tensor([2048, 1, 1, 1, 1], dtype=torch.float16, device=backend.device)
    sweep = Sweep(poses.view(1, 5, 1), poses.new_ones(5, 1, 16, 1), backend.name)
    assert sweep(poses.new_zeros(1, 1, 16)).unique().tolist() == [2052]


def test_fixed_and_held_couplings(backend):
    def run(dtype, device, sums):
        tensors = [*problem(9, 2, 3, 5, 4, passes=1), torch.arange(6.0).view(2, 3)]
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
        total = sums(*leaves)
        return [total, *torch.autograd.grad(total.square().sum(), leaves, materialize_grads=True)]

    def fused(poses, weight, targets, couplings):
        sweep = Sweep(poses, weight, backend.name)
        return sweep.fixed(couplings) + sweep.held(targets[0])

    def plain(poses, weight, targets, couplings):
        fixed = torch.einsum("ij,ijdk,bik->bjd", couplings, weight, poses)
        votes = torch.einsum("ijdk,bik->bijd", weight, poses)
        held = (votes * targets[0, :, None]).sum(3, keepdim=True).softmax(2).detach()
        return fixed + (held * votes).sum(1)

    assert_near(run(torch.float32, backend.device, fused), run(torch.float64, "cpu", plain))


def test_second_derivatives(backend):
    def run(dtype, device, open_sweep):
        leaves = [t.to(device, dtype).requires_grad_() for t in problem(3, 2, 3, 5, 4, passes=1)]
        sweep = open_sweep(*leaves[:2])
        total = sweep(leaves[2][0] + sweep(None))
        first = torch.autograd.grad(total.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    actual = run(torch.float32, backend.device, lambda *given: Sweep(*given, backend.name))
    expected = run(torch.float64, "cpu", lambda *given: lambda target: plain_sweep(*given, target))
    assert_near(actual, expected)


def test_a_second_backward_pass_gives_the_same_bits(backend):
    leaves = [t.to(backend.device).requires_grad_() for t in problem(2, 3, 3, 16, 8, passes=1)]
    total = Sweep(*leaves[:2], backend.name)(leaves[2][0]).square().sum()
    first, second = (torch.autograd.grad(total, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
