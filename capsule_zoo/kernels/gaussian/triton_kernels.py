# mypy: disable-error-code="no-untyped-def"
"""The parts of the Gaussian sweep that touch votes, in Triton.

Tiles and constants are those of ``kernels/triton_kernels.py``, but a tile's first axis counts
*strips*. A pose is S strips of K numbers, and each gives D numbers of a vote: a matrix pose has a
strip for each of its rows, and any other pose is a single one.

Windows and shifts are run-time arguments, so that the self-check covers every compiled kernel.
"""

import triton
import triton.language as tl

from capsule_zoo.kernels.triton_kernels import _product, _weight_tile

_VARYING = ["rows", "children", "positions", "types", "cells", "shifted", "chunk_size"]


@triton.jit
def _strips(block, rows, S: tl.constexpr, PAD_S: tl.constexpr, BLOCK: tl.constexpr):
    """Return each strip's row, its place in the pose, and whether it is real."""
    row = block * (BLOCK // PAD_S) + tl.arange(0, BLOCK) // PAD_S
    strip = tl.arange(0, BLOCK) % PAD_S
    return row, strip, (row < rows) & (strip < S)


@triton.jit
def _votes_tile(row, strip, real, M: tl.constexpr, D: tl.constexpr, S: tl.constexpr,
                PAD_M: tl.constexpr, PAD_D: tl.constexpr):  # fmt: skip
    """Return the offsets in a (rows, M, S * D) array, those within one of its rows, and a mask."""
    parent = tl.arange(0, PAD_M)[None, :, None]
    component = tl.arange(0, PAD_D)[None, None, :]
    within = (parent * S + strip[:, None, None]) * D + component
    inside = real[:, None, None] & (parent < M) & (component < D)
    return row.to(tl.int64)[:, None, None] * (M * S * D) + within, within, inside


@triton.jit
def _pairs_tile(row, real, child, children, M: tl.constexpr, PAD_M: tl.constexpr):
    """Return the offsets and the mask of one child in a (rows, children, M) array."""
    parent = tl.arange(0, PAD_M)[None, :]
    return (row.to(tl.int64)[:, None] * children + child) * M + parent, real[:, None] & (parent < M)


@triton.jit
def _load_poses(poses, windows, row, strip, real, child, children, positions, types, cells,
                K: tl.constexpr, S: tl.constexpr, PAD_K: tl.constexpr):  # fmt: skip
    """Return the strips of the capsule that each row sees as this child."""
    view = (row % positions) * (children // types) + child // types
    cell = tl.load(windows + view, real & (cells > 1), 0)
    capsule = ((row // positions).to(tl.int64) * types + child % types) * cells + cell
    k = tl.arange(0, PAD_K)[None, :]
    return tl.load(poses + (capsule * S + strip)[:, None] * K + k, real[:, None] & (k < K), 0.0)


@triton.jit(do_not_specialize=_VARYING)
def sweep_kernel(
    poses, weight, shift, windows, centre, operand, result,
    rows, children, positions, types, cells, shifted, chunk_size,
    M: tl.constexpr, D: tl.constexpr, K: tl.constexpr, S: tl.constexpr,
    PAD_M: tl.constexpr, PAD_D: tl.constexpr, PAD_K: tl.constexpr, PAD_S: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """One program takes a block of strips through a chunk of the children, with e = vote - centre.

    With ``SUMS``, ``operand`` weighs each (row, child, parent), and the result is this chunk's sums
    of e and of its square. Otherwise it is a slope and a curve, and the result is each
    ``<e, slope + curve * e / 2>``.
    """
    block, chunk = tl.program_id(0), tl.program_id(1)
    row, strip, real = _strips(block, rows, S, PAD_S, BLOCK)
    at, within, inside = _votes_tile(row, strip, real, M, D, S, PAD_M, PAD_D)
    weight_at, weight_inside = _weight_tile(M, D, K, PAD_M, PAD_D, PAD_K)
    size = tl.cast(rows, tl.int64) * (M * S * D)
    middle = tl.load(centre + at, inside, 0.0)
    if SUMS:
        first = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
        second = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
    else:
        slope = tl.load(operand + at, inside, 0.0)
        half_curve = 0.5 * tl.load(operand + size + at, inside, 0.0)
        whole_row = block * (BLOCK // PAD_S) + tl.arange(0, BLOCK // PAD_S)

    for child in range(chunk * chunk_size, tl.minimum((chunk + 1) * chunk_size, children)):
        pose = _load_poses(
            poses, windows, row, strip, real, child, children, positions, types, cells, K, S, PAD_K
        )
        earlier = tl.cast(child, tl.int64) * M
        matrix = tl.load(weight + earlier * (D * K) + weight_at, weight_inside, 0.0)
        votes = tl.reshape(_product(pose, matrix, PRECISION), (BLOCK, PAD_M, PAD_D))
        if shifted != 0:
            votes += tl.load(shift + earlier * (S * D) + within, inside, 0.0)
        error = votes - middle
        if SUMS:
            pair_at, pair_inside = _pairs_tile(row, real, child, children, M, PAD_M)
            weighted = tl.load(operand + pair_at, pair_inside, 0.0)[:, :, None] * error
            first += weighted
            second += weighted * error
        else:
            by_strip = tl.sum(tl.where(inside, error * (slope + half_curve * error), 0.0), 2)
            values = tl.sum(tl.reshape(by_strip, (BLOCK // PAD_S, PAD_S, PAD_M)), 1)
            pair_at, pair_inside = _pairs_tile(
                whole_row, whole_row < rows, child, children, M, PAD_M
            )
            tl.store(result + pair_at, values, pair_inside)
    if SUMS:
        tl.store(result + 2 * chunk * size + at, first, inside)
        tl.store(result + (2 * chunk + 1) * size + at, second, inside)


@triton.jit(do_not_specialize=[*_VARYING, "count", "padded_rows"])
def gradients_kernel(
    poses, weight, shift, windows, terms, d_seen, partial_d_weight, partial_d_shift,
    rows, children, positions, types, cells, shifted, chunk_size, count, padded_rows,
    M: tl.constexpr, D: tl.constexpr, K: tl.constexpr, S: tl.constexpr,
    PAD_M: tl.constexpr, PAD_D: tl.constexpr, PAD_K: tl.constexpr, PAD_S: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program takes one child through a chunk of the blocks of strips."""
    child, chunk = tl.program_id(0), tl.program_id(1)
    earlier = child.to(tl.int64) * M
    pairs = tl.cast(padded_rows, tl.int64) * children * M
    size = tl.cast(padded_rows, tl.int64) * (M * S * D)
    weight_at, weight_inside = _weight_tile(M, D, K, PAD_M, PAD_D, PAD_K)
    matrix = tl.load(weight + earlier * (D * K) + weight_at, weight_inside, 0.0)
    k = tl.arange(0, PAD_K)[None, :]

    d_matrix = tl.zeros((PAD_K, PAD_M * PAD_D), tl.float32)
    d_shifts = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
    for step in range(chunk_size):
        row, strip, real = _strips(chunk * chunk_size + step, rows, S, PAD_S, BLOCK)
        at, within, inside = _votes_tile(row, strip, real, M, D, S, PAD_M, PAD_D)
        pair_at, pair_inside = _pairs_tile(row, real, child, children, M, PAD_M)
        pose = _load_poses(
            poses, windows, row, strip, real, child, children, positions, types, cells, K, S, PAD_K
        )
        votes = tl.reshape(_product(pose, matrix, PRECISION), (BLOCK, PAD_M, PAD_D))
        if shifted != 0:
            votes += tl.load(shift + earlier * (S * D) + within, inside, 0.0)

        d_votes = tl.zeros((BLOCK, PAD_M, PAD_D), tl.float32)
        for index in range(count):
            term = terms + index * (pairs + 2 * size)
            weights = tl.load(term + pair_at, pair_inside, 0.0)
            intercept = tl.load(term + pairs + at, inside, 0.0)
            slope = tl.load(term + pairs + size + at, inside, 0.0)
            d_votes += weights[:, :, None] * (intercept + slope * votes)
        d_shifts += d_votes

        flat = tl.reshape(d_votes, (BLOCK, PAD_M * PAD_D))
        seen_at = ((row.to(tl.int64) * children + child) * S + strip)[:, None] * K + k
        d_pose = _product(flat, tl.trans(matrix), PRECISION)
        tl.store(d_seen + seen_at, d_pose, real[:, None] & (k < K))
        d_matrix += _product(tl.trans(pose), flat, PRECISION)

    done = chunk.to(tl.int64) * children * M + earlier
    tl.store(partial_d_weight + done * (D * K) + weight_at, d_matrix, weight_inside)
    if shifted != 0:
        strips = tl.arange(0, PAD_S)
        _, shift_at, shift_inside = _votes_tile(strips, strips, strips < S, M, D, S, PAD_M, PAD_D)
        d_shift = tl.sum(tl.reshape(d_shifts, (BLOCK // PAD_S, PAD_S, PAD_M, PAD_D)), 0)
        tl.store(partial_d_shift + done * (S * D) + shift_at, d_shift, shift_inside)
