/* The sweep with samples on the lanes, a tile at a time. Weights are broadcast from where they lie,
 * so any counts and dimensions fill the vectors. A "row" is one (parent, component). */

/* Children that are taken together, on one tile after another. */
enum { GROUP = CHILD_STEP };

/* Run `statement` with `K` equal to in_dim, as a constant for the usual values. */
#define WITH_IN_DIM(p, statement)                                                                 \
    switch ((p)->in_dim) {                                                                        \
    case 4: { const ptrdiff_t K = 4; statement; break; }                                          \
    case 8: { const ptrdiff_t K = 8; statement; break; }                                          \
    case 16: { const ptrdiff_t K = 16; statement; break; }                                        \
    default: { const ptrdiff_t K = (p)->in_dim; statement; }                                      \
    }

/* The same where poses and weights may be `paired` as in bfloat16.h, and `K` then counts pairs. */
#define WITH_PRODUCTS(p, statement)                                                               \
    if (!rounds_votes(p)) { const bool paired = false; WITH_IN_DIM(p, statement) }                \
    else if ((p)->in_dim == 8) { const bool paired = true; const ptrdiff_t K = 4; statement; }    \
    else { const bool paired = true; const ptrdiff_t K = 8; statement; }

static inline ptrdiff_t count_tiles(ptrdiff_t samples) { return (samples + TILE - 1) / TILE; }

/* Where a child's (2, parents) coefficients on the tile that starts at `sample` lie, in tiles. They
 * are in the order in which the kernels come to them. */
static inline ptrdiff_t kept_at(const Problem *p, ptrdiff_t child, ptrdiff_t sample) {
    const ptrdiff_t visit = child / GROUP * count_tiles(p->batch) + sample / TILE;
    return (visit * GROUP + child % GROUP) * 2 * p->parents;
}

INLINE void add_votes(tile *sum, int size, const float *weight, const tile *pose, ptrdiff_t K,
                      bool paired) {
    fetch_soon(weight + AHEAD, size * K);
    _Pragma("GCC unroll 8") FOR(k, K) UNROLL FOR(r, size) {
        if (paired) add_paired(sum + r, weight + r * K + k, pose + k);
        else add_weighted(sum + r, weight[r * K + k], pose + k);
    }
}

INLINE void plain_block(int size, const float *weight, const tile *poses, ptrdiff_t count,
                        ptrdiff_t rows, ptrdiff_t K, bool paired, tile *sums) {
    tile sum[ROWS];
    UNROLL FOR(r, size) copy(sum + r, sums + r);
    FOR(i, count) add_votes(sum, size, weight + i * rows * K, poses + i * K, K, paired);
    UNROLL FOR(r, size) copy(sums + r, sum + r);
}

/* Add the votes of `count` children to `sums`. */
FUNCTION void add_plain_votes(const Problem *p, const float *weight, const tile *poses,
                              ptrdiff_t count, tile *sums) {
    const ptrdiff_t rows = p->parents * p->out_dim;
    WITH_PRODUCTS(p, IN_BLOCKS(ROWS, row, size, rows,
        plain_block(size, weight + row * K, poses, count, rows, K, paired, sums + row)))
}

/* A child's votes can be added up only once all its couplings are known. They wait here, and are
 * added while the next child's are formed, whose multiply-adds hide their loads and stores. */
typedef struct {
    tile *votes;              /* (rows) */
    const tile *coefficients; /* (parents) */
    tile *sums;               /* (rows) */
} Waiting;

/* dot (+)= the sum of vote * operand over `size` rows. */
INLINE void add_dot(int size, const tile *vote, const tile *operand, bool adds, tile *dot) {
    /* One chain of additions for every four rows, so that none waits long for another. */
    const int chains = (size + 3) / 4;
    tile chain[(ROWS + 3) / 4];
    UNROLL FOR(c, chains) clear(chain + c);
    UNROLL FOR(r, size) add_product(chain + r % chains, vote + r, operand + r);
    UNROLL for (int c = 1; c < chains; c++) add_weighted(chain, 1.0f, chain + c);
    if (adds) add_weighted(chain, 1.0f, dot);
    copy(dot, chain);
}

INLINE void replace_votes(int size, const tile *vote, const tile *restrict coefficient,
                          tile *restrict votes, tile *restrict sums) {
    UNROLL FOR(r, size) add_product(sums + r, coefficient, votes + r), copy(votes + r, vote + r);
}

INLINE void vote_blocks(const Problem *p, const float *restrict weight, const tile *restrict pose,
                        ptrdiff_t K, bool paired, const tile *operands, ptrdiff_t count, tile *dots,
                        bool waits, Waiting w) {
    const ptrdiff_t M = p->parents, D = p->out_dim;
    /* The parents are the inner loop, which then has no choice of sizes to make. */
    IN_BLOCKS(ROWS, d, size, D, FOR(j, M) {
        const ptrdiff_t row = j * D + d;
        tile vote[ROWS];
        UNROLL FOR(r, size) clear(vote + r);
        add_votes(vote, size, weight + row * K, pose, K, paired);
        if (waits) replace_votes(size, vote, w.coefficients + j, w.votes + row, w.sums + row);
        FOR(q, count)
            add_dot(size, vote, opaque(operands + q * M * D + row), d > 0, dots + q * M + j);
    });
}

/* Form one child's votes, and in `dots` the coefficients that `normalise` makes of their dot
 * products with the operands. The votes that were `waiting` are added, and replaced by these. */
FUNCTION void vote(const Problem *p, const float *weight, const tile *pose, const tile *operands,
                   tile *dots, const Waiting *waiting) {
    if (p->operands == 1) {
        WITH_PRODUCTS(p, vote_blocks(p, weight, pose, K, paired, operands, 1, dots, true, *waiting))
    } else {
        WITH_PRODUCTS(p, vote_blocks(p, weight, pose, K, paired, operands, 2, dots, true, *waiting))
    }
    normalise(p, dots, p->operands);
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

/* Transpose the poses of `count` children, for up to a tile of samples. */
INLINE void pack_poses(const Problem *p, const float *from, ptrdiff_t samples, ptrdiff_t count,
                       tile *poses) {
    const ptrdiff_t stride = p->children * p->in_dim, columns = count * p->in_dim;
    if (!rounds_votes(p)) {
        rows_to_tiles(from, stride, samples, columns, poses);
        return;
    }
    enum { MOST_PAIRS = GROUP * 16 / 2 };
    float pairs[TILE * MOST_PAIRS];
    FOR(b, least(samples, TILE)) round_to_pairs(from + b * stride, columns, pairs + b * MOST_PAIRS);
    rows_to_tiles(pairs, MOST_PAIRS, samples, columns / 2, poses);
}

FUNCTION bool wide_sum_votes(const Problem *p, Range samples, Range children, float *out) {
    const ptrdiff_t M = p->parents, D = p->out_dim, K = p->in_dim, Q = p->operands, rows = M * D;
    const ptrdiff_t tiles = count_tiles(samples.end - samples.begin), stride = p->children * K;
    const ptrdiff_t width = rounds_votes(p) ? K / 2 : K; /* of a pose as the products read it */
    tile *operands = allocate_tiles(tiles * Q * rows), *all_sums = allocate_zeros(tiles * rows);
    tile *poses = allocate_tiles(GROUP * K), *votes = allocate_zeros(rows);
    tile *all_dots = allocate_zeros(2 * Q * M); /* this child's and the waiting one's, by turns */
    float *rounded = (float *)allocate(rounds_votes(p) * (GROUP * rows * width / LANES + 1));
    const bool allocated = operands && all_sums && poses && votes && all_dots && rounded;
    if (!allocated) goto done;

    pack_operands(p, samples, operands);
    Waiting waiting = {votes, all_dots, all_sums};
    ptrdiff_t turn = 0;
    for (ptrdiff_t first = children.begin; first < children.end; first += GROUP) {
        const ptrdiff_t count = least(GROUP, children.end - first);
        const float *weight = p->weight + first * rows * K;
        if (rounds_votes(p)) round_to_pairs(weight, count * rows * K, rounded), weight = rounded;
        FOR(t, tiles) {
            const ptrdiff_t b = samples.begin + t * TILE;
            const float *from = p->poses + b * stride + first * K;
            /* Poses are read in short runs far apart, which the processor does not foresee. */
            const float *next =
                from + (t + 1 < tiles ? TILE * stride : GROUP * K - t * TILE * stride);
            tile *sums = all_sums + t * rows;
            pack_poses(p, from, samples.end - b, count, poses);
            if (Q == 0) {
                FOR(n, TILE) fetch_later(next + n * stride, GROUP * K);
                add_plain_votes(p, weight, poses, count, sums);
                continue;
            }
            FOR(i, count) {
                for (ptrdiff_t n = i; n < TILE; n += GROUP)
                    fetch_later(next + n * stride, GROUP * K);
                tile *dots = all_dots + (turn ^= 1) * Q * M;
                if (p->coefficients) {
                    dots = (tile *)p->coefficients[0] + kept_at(p, first + i, b);
                    fetch_soon(dots + 2 * M, 2 * M * TILE);
                }
                vote(p, weight + i * rows * width, poses + i * width, operands + t * Q * rows,
                     dots, &waiting);
                waiting = (Waiting){votes, dots + (Q - 1) * M, sums};
            }
        }
    }
    if (Q) FOR(j, M) FOR(d, D)
        add_product(waiting.sums + j * D + d, waiting.coefficients + j, votes + j * D + d);
    FOR(t, tiles) {
        const ptrdiff_t b = samples.begin + t * TILE;
        tiles_to_rows(all_sums + t * rows, rows, samples.end - b, rows, out + b * rows);
    }
done:
    free(operands), free(all_sums), free(poses), free(votes), free(all_dots), free(rounded);
    return allocated;
}
