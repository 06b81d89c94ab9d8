"""Dynamic routing on any backend: the work that is checked and timed."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from capsule_zoo.kernels.arithmetic import allows_tf32
from capsule_zoo.kernels.curves import Curve
from capsule_zoo.kernels.normalisers import NORMALISERS, normalise
from capsule_zoo.kernels.operators import TARGET_SLOTS
from capsule_zoo.kernels.sweep import Sweep
from capsule_zoo.kernels.triton_sweep import size_to_loop

PASSES = 3
WHOLE = "whole routing"
"""In place of a backend: ``native``, with the squash inside its kernel."""
AGREEMENT = 1e-3
"""The relative error within which two ways to run a whole model in float32 must agree."""

Matrices = tuple[int, int, int]
"""The parents, out_dim and in_dim of a layer."""

# Sizes that fill no vector, then those of real layers. Between them, Triton runs on both numbers of
# warps, with tensor cores and without.
CHECKED_MATRICES = ((5, 7, 3), (10, 16, 8), (16, 16, 16))


def _squash(total: Tensor) -> Tensor:
    squared = total.square().sum(-1, keepdim=True)
    return total * ((squared + 1e-12).sqrt() / (1 + squared))


def route(
    poses: Tensor, weight: Tensor, backend: str, normaliser: str = "softmax", passes: int = PASSES
) -> Tensor:
    """Return the parents' poses. ``reference`` is the best plain einsum form, on stored votes."""
    if backend == "reference":
        return _route_stored_votes(poses, weight, normaliser, passes)
    # A declared curve takes the C kernel that runs all passes in one call.
    name, squash = ("native", Curve("rational")) if backend == WHOLE else (backend, _squash)
    return Sweep(poses, weight, name).iterate(squash, passes, normaliser=normaliser)[0]


def _route_stored_votes(poses: Tensor, weight: Tensor, normaliser: str, passes: int) -> Tensor:
    # The order of each einsum's operands is the quickest of the eight; some take twice as long.
    votes = torch.einsum("ijdk,bik->bjid", weight, poses).contiguous()
    logits = votes.new_zeros(votes.shape[:3])
    for done in range(1, passes + 1):
        pose = _squash(torch.einsum("bji,bjid->bjd", normalise(logits, normaliser, dim=1), votes))
        if done < passes:
            logits = logits + torch.einsum("bjid,bjd->bji", votes, pose)
    return pose


def random_problem(sizes: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return poses, weights and a gradient of the output, leaving torch's random state alone."""
    batch, children, parents, out_dim, in_dim = sizes
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, children, in_dim), sizes[1:], (batch, parents, out_dim)
    poses, weight, upstream = (
        torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
        for shape in shapes
    )
    return [tensor.to(device, dtype) for tensor in (_squash(poses), 0.3 * weight, upstream)]


def with_gradients(
    problem: Sequence[Tensor], backend: str, normaliser: str = "softmax", passes: int = PASSES
) -> tuple[Tensor, ...]:
    """Run forward and backward. Return the output, du and dW."""
    leaves = [tensor.detach().requires_grad_() for tensor in problem[:2]]
    with torch.enable_grad():
        pose = route(leaves[0], leaves[1], backend, normaliser, passes)
    return pose.detach(), *torch.autograd.grad(pose, leaves, problem[2].to(pose.dtype))


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the worst error of any tensor, relative to its norm, or NaN if there is one."""
    errors = [
        (got.detach().to(want.device) - want.detach()).norm() / (want.detach().norm() + 1e-30)
        for got, want in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


def tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """Return the relative error above which a backend counts as broken."""
    if dtype == torch.float32 and not (device.type == "cuda" and allows_tf32()):
        return 1e-4  # a single product in TF32 is out by more
    return 1e-1 if dtype == torch.bfloat16 else 2e-2


def judge_error(
    measure: Callable[[], float], device: torch.device, dtype: torch.dtype
) -> tuple[bool, str]:
    """Return whether a self-check runs and is within tolerance, and what it found."""
    try:
        error = measure()
    except Exception as failure:  # drivers, compilers and assemblers each raise their own types
        return False, f"{type(failure).__name__}: {failure}"
    return error <= tolerance(device, dtype), f"relative error {error:.1e}"


def self_check(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    shapes: Sequence[Matrices] = CHECKED_MATRICES,
) -> float:
    """Return a backend's worst error in the output, du and dW, against float64 on the CPU."""
    # Rounding can change which parent is a child's extreme, and with it max-min's gradient.
    precise = tolerance(device, dtype) < 1e-2
    normalisers = [name for name in NORMALISERS if precise or name != "max-min"]
    actual: list[Tensor] = []
    expected: list[Tensor] = []
    for matrices in shapes:
        batch, children = size_to_loop(matrices, dtype)
        cases = [(batch, name, PASSES) for name in normalisers]
        # One pass alone, and more than one call of the gradients' kernel takes.
        cases += [(1, "softmax", 1), (1, "softmax", TARGET_SLOTS + 2)]
        for samples, normaliser, passes in cases:
            problem = random_problem((samples, children, *matrices), device, dtype)
            exact = [tensor.cpu().double() for tensor in problem]
            actual += with_gradients(problem, backend, normaliser, passes)
            expected += with_gradients(exact, "reference", normaliser, passes)
    return relative_error(actual, expected)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time one call, waiting for the device before and after."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
