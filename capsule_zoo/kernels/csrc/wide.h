/* The sweep with samples on the lanes, a tile at a time. Weights are broadcast from where they lie,
 * so any counts and dimensions fill the vectors. A "row" is one (parent, component). */

/* Children whose poses are transposed together. */
enum { GROUP = 16 };
/* dW is formed in patches of LANES entries, this many to a row. */
enum { PATCH = 4, PATCH_ROWS = LANES / PATCH };

/* Run `statement` with `K` equal to in_dim, as a constant for the usual values. */
#define WITH_IN_DIM(p, statement)                                                                 \
    switch ((p)->in_dim) {                                                                        \
    case 4: { const ptrdiff_t K = 4; statement; break; }                                          \
    case 8: { const ptrdiff_t K = 8; statement; break; }                                          \
    case 16: { const ptrdiff_t K = 16; statement; break; }                                        \
    default: { const ptrdiff_t K = (p)->in_dim; statement; }                                      \
    }

static inline ptrdiff_t all_tiles(const Problem *p) { return (p->batch + TILE - 1) / TILE; }

/* The (2, parents) coefficients of one pass, for one child on the tile that starts at `sample`. */
INLINE tile *kept(const Problem *p, ptrdiff_t pass, ptrdiff_t child, ptrdiff_t sample) {
    return (tile *)p->coefficients[pass] + (child * all_tiles(p) + sample / TILE) * 2 * p->parents;
}

INLINE void add_votes(tile *sum, int size, const float *weight, const tile *pose, ptrdiff_t K) {
    _Pragma("GCC unroll 8") FOR(k, K) {
        UNROLL FOR(r, size) add_weighted(sum + r, weight[r * K + k], pose + k);
    }
}

INLINE void plain_block(int size, const float *weight, const tile *poses, ptrdiff_t count,
                        ptrdiff_t rows, ptrdiff_t K, tile *sums) {
    tile sum[ROWS];
    UNROLL FOR(r, size) copy(sum + r, sums + r);
    FOR(i, count) add_votes(sum, size, weight + i * rows * K, poses + i * K, K);
    UNROLL FOR(r, size) copy(sums + r, sum + r);
}

/* Add the votes of `count` children to `sums`. */
FUNCTION void add_plain_votes(const Problem *p, const float *weight, const tile *poses,
                              ptrdiff_t count, tile *sums) {
    const ptrdiff_t rows = p->parents * p->out_dim;
    WITH_IN_DIM(p, IN_BLOCKS(row, size, rows,
        plain_block(size, weight + row * K, poses, count, rows, K, sums + row)))
}

INLINE void vote_block(int size, const float *weight, const tile *pose, ptrdiff_t K,
                       const tile *operand, ptrdiff_t count, ptrdiff_t rows, tile *dot,
                       ptrdiff_t parents, tile *votes) {
    tile vote[ROWS];
    UNROLL FOR(r, size) clear(vote + r);
    add_votes(vote, size, weight, pose, K);
    if (votes) {
        UNROLL FOR(r, size) copy(votes + r, vote + r);
    }
    for (ptrdiff_t q = 0; q < count; q++, dot += parents, operand += rows) {
        /* One chain of additions for every four rows, so that none waits long for another. */
        tile chain[(ROWS + 3) / 4];
        copy(chain, dot);
        UNROLL for (int c = 1; 4 * c < size; c++) clear(chain + c);
        UNROLL FOR(r, size) add_product(chain + r / 4, vote + r, operand + r);
        UNROLL for (int c = 1; 4 * c < size; c++) add_weighted(chain, 1.0f, chain + c);
        copy(dot, chain);
    }
}

/* Form one child's votes, which may be NULL, and the coefficients that `normalise` makes of their
 * dot products with `count` operands. */
FUNCTION void vote(const Problem *p, const float *weight, const tile *pose, const tile *operands,
                   ptrdiff_t count, tile *dots, tile *votes) {
    const ptrdiff_t M = p->parents, D = p->out_dim;
    memset(dots, 0, (size_t)(count * M) * sizeof(tile));
    WITH_IN_DIM(p, FOR(j, M) IN_BLOCKS(d, size, D,
        vote_block(size, weight + (j * D + d) * K, pose, K, operands + j * D + d, count, M * D,
                   dots + j, M, votes ? votes + j * D + d : NULL)))
    normalise(p, dots, count);
}

INLINE void add_scaled(int size, tile *restrict sums, const tile *restrict scale,
                       const tile *restrict votes) {
    UNROLL FOR(r, size) add_product(sums + r, scale, votes + r);
}

/* Poses are read in short runs far apart, which the processor does not foresee. */
INLINE void prefetch_run(const float *from, ptrdiff_t floats) {
    for (ptrdiff_t at = 0; at < floats; at += 16) __builtin_prefetch(from + at, 0, 2);
}

/* Transpose the operands of some samples to (tile, operand, row). */
INLINE void pack_operands(const Problem *p, Range samples, tile *packed) {
    const ptrdiff_t rows = p->parents * p->out_dim;
    for (ptrdiff_t b = samples.begin; b < samples.end; b += TILE) {
        FOR(q, p->operands) {
            const float *from = p->operand + (q * p->batch + b) * rows;
            rows_to_tiles(from, rows, samples.end - b, rows, packed);
            packed += rows;
        }
    }
}

FUNCTION bool wide_sum_votes(const Problem *p, Range samples, Range children, float *out) {
    const ptrdiff_t M = p->parents, D = p->out_dim, K = p->in_dim, Q = p->operands, rows = M * D;
    const ptrdiff_t tiles = (samples.end - samples.begin + TILE - 1) / TILE;
    tile *operands = allocate_tiles(tiles * Q * rows), *all_sums = allocate_tiles(tiles * rows);
    tile *poses = allocate_tiles(GROUP * K), *votes = allocate_tiles(rows);
    tile *dots = allocate_tiles(Q * M);
    const bool allocated = operands && all_sums && poses && votes && dots;
    if (!allocated) goto done;

    pack_operands(p, samples, operands);
    memset(all_sums, 0, (size_t)(tiles * rows) * sizeof(tile));
    for (ptrdiff_t first = children.begin; first < children.end; first += GROUP) {
        const ptrdiff_t count = least(GROUP, children.end - first);
        const float *weight = p->weight + first * rows * K;
        FOR(t, tiles) {
            const ptrdiff_t b = samples.begin + t * TILE;
            tile *sums = all_sums + t * rows;
            rows_to_tiles(p->poses + (b * p->children + first) * K, p->children * K,
                          samples.end - b, count * K, poses);
            if (Q == 0) {
                add_plain_votes(p, weight, poses, count, sums);
                continue;
            }
            FOR(i, count) {
                const ptrdiff_t coming = (t + 1 < tiles ? b + TILE : samples.begin) + i;
                const ptrdiff_t next = t + 1 < tiles ? first : first + GROUP;
                if (i < TILE && coming < samples.end && next + GROUP <= children.end)
                    prefetch_run(p->poses + (coming * p->children + next) * K, GROUP * K);
                tile *keep = p->coefficients ? kept(p, 0, first + i, b) : NULL;
                if (keep) prefetch_run((const float *)keep, 2 * M * TILE);
                vote(p, weight + i * rows * K, poses + i * K, operands + t * Q * rows, Q, dots,
                     votes);
                if (keep) FOR(n, 2 * M) copy(keep + n, dots + n);
                const tile *coefficient = dots + (Q - 1) * M;
                FOR(j, M) IN_BLOCKS(d, size, D,
                    add_scaled(size, sums + j * D + d, coefficient + j, votes + j * D + d));
            }
        }
    }
    FOR(t, tiles) {
        const ptrdiff_t b = samples.begin + t * TILE;
        tiles_to_rows(all_sums + t * rows, rows, samples.end - b, rows, out + b * rows);
    }
done:
    free(operands), free(all_sums), free(poses), free(votes), free(dots);
    return allocated;
}

/* d_vote = the plain sum's gradient + over the passes (coupling * g + d_logit * V).
 * The first `width` components of du are taken while it is still in registers. */
INLINE void d_vote_block(int size, const tile *operand, ptrdiff_t Q, ptrdiff_t rows,
                         const tile *dot, ptrdiff_t parents, const float *weight, ptrdiff_t K,
                         int width, tile *d_votes, tile *d_pose) {
    tile sum[ROWS];
    if (Q % 2) {
        UNROLL FOR(r, size) copy(sum + r, operand + (Q - 1) * rows + r);
    } else {
        UNROLL FOR(r, size) clear(sum + r);
    }
    for (ptrdiff_t q = 1; q < Q; q += 2, operand += 2 * rows, dot += 2 * parents) {
        UNROLL FOR(r, size) add_product(sum + r, dot + parents, operand + r);
        UNROLL FOR(r, size) add_product(sum + r, dot, operand + rows + r);
    }
    UNROLL FOR(r, size) {
        copy(d_votes + r, sum + r);
        UNROLL FOR(k, width) add_weighted(d_pose + k, weight[r * K + k], sum + r);
    }
}

INLINE void d_pose_block(int size, const float *weight, const tile *d_votes, ptrdiff_t rows,
                         ptrdiff_t K, tile *d_pose) {
    tile sum[ROWS];
    UNROLL FOR(k, size) clear(sum + k);
    _Pragma("GCC unroll 2") FOR(row, rows) {
        UNROLL FOR(k, size) add_weighted(sum + k, weight[row * K + k], d_votes + row);
    }
    UNROLL FOR(k, size) copy(d_pose + k, sum + k);
}

INLINE void d_vote_blocks(const Problem *p, const float *weight, const tile *operands,
                          const tile *dots, ptrdiff_t K, int width, tile *d_votes, tile *d_pose) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands;
    tile sum[8];
    UNROLL FOR(k, width) clear(sum + k);
    FOR(j, M) IN_BLOCKS(d, size, D,
        d_vote_block(size, operands + j * D + d, Q, M * D, dots + j, M, weight + (j * D + d) * K, K,
                     width, d_votes + j * D + d, sum));
    UNROLL FOR(k, width) copy(d_pose + k, sum + k);
    IN_BLOCKS(k, size, K - width,
        d_pose_block(size, weight + width + k, d_votes, M * D, K, d_pose + width + k));
}

/* One child on the tile that starts at `sample`: the gradients of its votes and of its pose. */
FUNCTION void child_gradients(const Problem *p, ptrdiff_t child, ptrdiff_t sample, const tile *pose,
                              const tile *operands, tile *dots, tile *d_votes, tile *d_pose) {
    const ptrdiff_t passes = p->operands / 2, each = 2 * p->parents;
    const float *weight = p->weight + child * p->parents * p->out_dim * p->in_dim;
    if (p->coefficients) {
        FOR(pass, passes) {
            const tile *from = kept(p, pass, child, sample);
            FOR(n, each) copy(dots + pass * each + n, from + n);
            if (child + 1 < p->children) prefetch_run((const float *)(from + each), each * TILE);
        }
    } else if (passes) {
        vote(p, weight, pose, operands, 2 * passes, dots, NULL);
    }
    if (ROWS == 16 && p->in_dim == 8) d_vote_blocks(p, weight, operands, dots, 8, 8, d_votes, d_pose);
    else d_vote_blocks(p, weight, operands, dots, p->in_dim, 0, d_votes, d_pose);
}

/* Tiles that lie `step` apart, with room after each run for the overhang of a last patch. */
typedef struct {
    tile *data;
    ptrdiff_t step;
} Runs;

static Runs allocate_runs(ptrdiff_t runs, ptrdiff_t length) {
    /* An odd step keeps the runs out of each other's cache sets. */
    Runs made = {NULL, (length + PATCH) | 1};
    if ((made.data = allocate_tiles(runs * made.step)))
        memset(made.data, 0, (size_t)(runs * made.step) * sizeof(tile));
    return made;
}

INLINE vec patch_sums(Runs d_votes, Runs pose, ptrdiff_t tiles, ptrdiff_t row, ptrdiff_t k) {
    vec sum[LANES];
    UNROLL FOR(n, LANES) sum[n] = ZERO;
    const tile *left = d_votes.data + row, *right = pose.data + k;
    for (ptrdiff_t t = 0; t < tiles; t++, left += d_votes.step, right += pose.step) {
        PARTS(s) UNROLL FOR(n, LANES) sum[n] += left[n / PATCH].part[s] * right[n % PATCH].part[s];
    }
    return lane_sums(sum);
}

/* dW[row, k] (+)= the sum over tiles and lanes of d_vote[row] * pose[k]. */
FUNCTION void weight_gradient(const Problem *p, Runs d_votes, Runs pose, ptrdiff_t tiles, bool add,
                              float *d_weight) {
    typedef float line __attribute__((vector_size(4 * PATCH), may_alias, aligned(4)));
    const ptrdiff_t rows = p->parents * p->out_dim, K = p->in_dim;
    for (ptrdiff_t row = 0; row < rows; row += PATCH_ROWS) {
        for (ptrdiff_t k = 0; k < K; k += PATCH) {
            const vec total = patch_sums(d_votes, pose, tiles, row, k);
            float *out = d_weight + row * K + k;
            if (row + PATCH_ROWS <= rows && k + PATCH <= K) {
                UNROLL FOR(r, PATCH_ROWS) {
                    line *to = (line *)(out + r * K), sums = ((const line *)&total)[r];
                    if (add) sums += *to;
                    *to = sums;
                }
                continue;
            }
            FOR(r, least(PATCH_ROWS, rows - row)) FOR(c, least(PATCH, K - k))
                out[r * K + c] = (add ? out[r * K + c] : 0) + total[r * PATCH + c];
        }
    }
}

FUNCTION bool wide_gradients(const Problem *p, Range children, float *d_poses, float *d_weight) {
    const ptrdiff_t K = p->in_dim, Q = p->operands, rows = p->parents * p->out_dim;
    const ptrdiff_t most = (least(BLOCK, p->batch) + TILE - 1) / TILE, stride = p->children * K;
    const Runs d_votes = allocate_runs(most, rows), poses = allocate_runs(most, GROUP * K);
    tile *operands = allocate_tiles(most * Q * rows), *d_group = allocate_tiles(most * GROUP * K);
    tile *dots = allocate_tiles(Q * p->parents);
    const bool allocated = operands && d_votes.data && poses.data && d_group && dots;

    for (ptrdiff_t begin = 0; allocated && begin < p->batch; begin += BLOCK) {
        const Range samples = {begin, least(begin + BLOCK, p->batch)};
        const ptrdiff_t tiles = (samples.end - begin + TILE - 1) / TILE;
        pack_operands(p, samples, operands);
        for (ptrdiff_t first = children.begin; first < children.end; first += GROUP) {
            const ptrdiff_t count = least(GROUP, children.end - first);
            FOR(t, tiles) {
                const ptrdiff_t b = begin + t * TILE;
                rows_to_tiles(p->poses + b * stride + first * K, stride, samples.end - b, count * K,
                              poses.data + t * poses.step);
            }
            FOR(i, count) {
                const ptrdiff_t offset = (first + i) * rows * K;
                const Runs pose = {poses.data + i * K, poses.step};
                FOR(t, tiles) {
                    const ptrdiff_t b = begin + t * TILE + i;
                    if (i < TILE && b < samples.end && first + 2 * GROUP <= children.end) {
                        prefetch_run(p->poses + b * stride + (first + GROUP) * K, GROUP * K);
                        prefetch_run(d_poses + b * stride + first * K, GROUP * K);
                    }
                    child_gradients(p, first + i, begin + t * TILE, pose.data + t * pose.step,
                                    operands + t * Q * rows, dots, d_votes.data + t * d_votes.step,
                                    d_group + (t * GROUP + i) * K);
                }
                weight_gradient(p, d_votes, pose, tiles, begin > 0 || p->adds_d_weight, d_weight + offset);
            }
            FOR(t, tiles) {
                const ptrdiff_t b = begin + t * TILE;
                tiles_to_rows(d_group + t * GROUP * K, stride, samples.end - b, count * K,
                              d_poses + b * stride + first * K);
            }
        }
    }
    free(operands), free(d_votes.data), free(poses.data), free(d_group), free(dots);
    return allocated;
}
