# mypy: disable-error-code="no-untyped-def"
"""The sweep in Triton. A tile is ``BLOCK`` samples by all (parent, component) rows, padded.

Names in capitals are compile-time constants: M, D and K are the parents, out_dim and in_dim, and
``PAD_*`` the same, rounded up to powers of two.
"""

import triton
import triton.language as tl

from capsule_zoo.kernels.normalisers import NORMALISERS

# The normaliser and the gradients' count of operands are run-time arguments, so that the self-check
# covers every kernel that is compiled for a layer.
_LEAKY = tl.constexpr(NORMALISERS.index("leaky"))
_SIGMOID = tl.constexpr(NORMALISERS.index("sigmoid"))
_MAX_MIN = tl.constexpr(NORMALISERS.index("max-min"))
_VARYING = ["batch", "children", "chunk_size", "normaliser"]


@triton.jit
def _product(left, right, PRECISION: tl.constexpr):
    """A matrix product, accumulated in float32. Without a precision, no tensor cores are used."""
    if PRECISION == "":
        # The inner axis comes first: Triton 3.6 turns a sum over the middle one into a TF32 dot.
        columns, rows = tl.trans(left).to(tl.float32), right.to(tl.float32)
        result = tl.sum(columns[:, :, None] * rows[:, None, :], 0)
    else:
        result = tl.dot(left, right, input_precision=PRECISION)
    return result


@triton.jit
def _normalise(logits, d_couplings, real, normaliser):
    """Return the couplings and the logits' gradient, both zero where a parent is not ``real``."""
    top = tl.max(tl.where(real, logits, float("-inf")), 1)[:, None]
    if normaliser == _SIGMOID:
        odds = tl.exp(-tl.abs(logits))
        couplings = tl.where(logits < 0, odds, 1.0) / (1 + odds)
        d_logits = d_couplings * odds / ((1 + odds) * (1 + odds))
    elif normaliser == _MAX_MIN:
        low = tl.min(tl.where(real, logits, float("inf")), 1)[:, None]
        # Triton's extremes skip a NaN, where torch's return it.
        nan = tl.sum(tl.where(real & (logits != logits), logits, 0.0), 1)[:, None]
        tied = top - low + nan == 0
        spread = tl.where(tied, 1.0, top - low + nan)
        couplings = tl.where(tied, 1.0, (logits - low) / spread)
        lowest = (real & (logits == low)).to(tl.float32)
        highest = (real & (logits == top)).to(tl.float32)
        d_low = tl.sum(tl.where(real, d_couplings * (couplings - 1), 0.0), 1) / tl.sum(lowest, 1)
        d_top = -tl.sum(tl.where(real, d_couplings * couplings, 0.0), 1) / tl.sum(highest, 1)
        d_logits = d_couplings + lowest * d_low[:, None] + highest * d_top[:, None]
        d_logits = tl.where(tied, 0.0, d_logits / spread)
    else:
        orphan = tl.where(normaliser == _LEAKY, 0.0, float("-inf"))
        shift = tl.maximum(top, orphan)
        shares = tl.exp(tl.where(real, logits - shift, float("-inf")))
        couplings = shares / (tl.sum(shares, 1)[:, None] + tl.exp(orphan - shift))
        d_logits = couplings * (d_couplings - tl.sum(couplings * d_couplings, 1)[:, None])
    return tl.where(real, couplings, 0.0), tl.where(real, d_logits, 0.0)


@triton.jit
def _sums_tile(M: tl.constexpr, D: tl.constexpr, PAD_M: tl.constexpr, PAD_D: tl.constexpr,
               BLOCK: tl.constexpr, samples):  # fmt: skip
    """Return the offsets and the mask of the first ``samples`` rows of a (batch, M, D) array."""
    sample = tl.arange(0, BLOCK)[:, None, None]
    parent = tl.arange(0, PAD_M)[None, :, None]
    component = tl.arange(0, PAD_D)[None, None, :]
    inside = (sample < samples) & (parent < M) & (component < D)
    return (sample * M + parent) * D + component, inside


@triton.jit
def _weight_tile(M: tl.constexpr, D: tl.constexpr, K: tl.constexpr, PAD_M: tl.constexpr,
                 PAD_D: tl.constexpr, PAD_K: tl.constexpr):  # fmt: skip
    """Return the offsets and the mask of one child's weights, as (PAD_K, PAD_M * PAD_D)."""
    row = tl.arange(0, PAD_M * PAD_D)[None, :]
    k = tl.arange(0, PAD_K)[:, None]
    parent, component = row // PAD_D, row % PAD_D
    return (parent * D + component) * K + k, (parent < M) & (component < D) & (k < K)


@triton.jit(do_not_specialize=_VARYING)
def sum_votes_kernel(
    poses, weight, operands, partial_sums, batch, children, chunk_size, normaliser,
    M: tl.constexpr, D: tl.constexpr, K: tl.constexpr,
    PAD_M: tl.constexpr, PAD_D: tl.constexpr, PAD_K: tl.constexpr, BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program sums a chunk of the children for a block of samples."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    samples = start + tl.arange(0, BLOCK)
    chunk = tl.program_id(1).to(tl.int64)
    size = tl.cast(batch, tl.int64) * (M * D)
    at, inside = _sums_tile(M, D, PAD_M, PAD_D, BLOCK, (batch - start).to(tl.int32))
    operands += start * (M * D)
    weight_at, weight_inside = _weight_tile(M, D, K, PAD_M, PAD_D, PAD_K)
    k = tl.arange(0, PAD_K)[None, :]
    pose_inside = (samples[:, None] < batch) & (k < K)
    real = tl.arange(0, PAD_M)[None, :] < M
    if OPERANDS > 0:
        target = tl.load(operands + at, inside, 0.0)
    if OPERANDS > 1:
        upstream = tl.load(operands + size + at, inside, 0.0)

    total = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
    for child in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, children)):
        pose = tl.load(poses + (samples[:, None] * children + child) * K + k, pose_inside, 0.0)
        matrix = tl.load(weight + child * (M * D * K) + weight_at, weight_inside, 0.0)
        votes = tl.reshape(_product(pose, matrix, PRECISION), (BLOCK, PAD_M, PAD_D))
        if OPERANDS == 0:
            total += votes
        else:
            logits = tl.sum(votes * target, 2)
            if OPERANDS == 1:
                coefficients, _ = _normalise(logits, logits, real, normaliser)
            else:
                _, coefficients = _normalise(logits, tl.sum(votes * upstream, 2), real, normaliser)
            total += coefficients[:, :, None] * votes
    tl.store(partial_sums + chunk * size + start * (M * D) + at, total, inside)


@triton.jit(do_not_specialize=[*_VARYING, "count"])
def gradients_kernel(
    poses, weight, operands, d_poses, partial_d_weight, batch, children, chunk_size, normaliser,
    count, M: tl.constexpr, D: tl.constexpr, K: tl.constexpr,
    PAD_M: tl.constexpr, PAD_D: tl.constexpr, PAD_K: tl.constexpr, BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One program takes one child through a chunk of the blocks of samples."""
    child = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1).to(tl.int64)
    size = tl.cast(batch, tl.int64) * (M * D)
    weight_at, weight_inside = _weight_tile(M, D, K, PAD_M, PAD_D, PAD_K)
    matrix = tl.load(weight + child * (M * D * K) + weight_at, weight_inside, 0.0)
    k = tl.arange(0, PAD_K)[None, :]
    real = tl.arange(0, PAD_M)[None, :] < M

    d_matrix = tl.zeros((PAD_K, PAD_M * PAD_D), tl.float32)
    for step in range(chunk_size):
        start = (chunk * chunk_size + step) * BLOCK
        samples = start + tl.arange(0, BLOCK)
        at, inside = _sums_tile(M, D, PAD_M, PAD_D, BLOCK, (batch - start).to(tl.int32))
        operand = operands + start * (M * D)
        pose_at = (samples[:, None] * children + child) * K + k
        pose_inside = (samples[:, None] < batch) & (k < K)
        pose = tl.load(poses + pose_at, pose_inside, 0.0)
        votes = tl.reshape(_product(pose, matrix, PRECISION), (BLOCK, PAD_M, PAD_D))

        d_votes = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
        if count % 2 == 1:
            d_votes += tl.load(operand + (count - 1) * size + at, inside, 0.0)
        for _ in range(count // 2):
            target = tl.load(operand + at, inside, 0.0)
            upstream = tl.load(operand + size + at, inside, 0.0)
            operand += 2 * size
            couplings, d_logits = _normalise(
                tl.sum(votes * target, 2), tl.sum(votes * upstream, 2), real, normaliser
            )
            d_votes += couplings[:, :, None] * upstream + d_logits[:, :, None] * target

        flat = tl.reshape(d_votes, (BLOCK, PAD_M * PAD_D)).to(matrix.dtype)
        tl.store(d_poses + pose_at, _product(flat, tl.trans(matrix), PRECISION), pose_inside)
        d_matrix += _product(tl.trans(pose), flat, PRECISION)
    first = (chunk * children + child) * (M * D * K)
    tl.store(partial_d_weight + first + weight_at, d_matrix, weight_inside)
