/* du and dW with samples on the lanes.
 *
 * A "visit" takes a group of children on one or two tiles. It goes parent by parent, so that a
 * parent's operands stay in L1 for the whole group, and the votes' gradients never leave it. */

/* The tiles of a visit: two share each load of a weight, unless a tile's own vectors do. */
enum { TOGETHER = 2 / SPAN };
/* Parents are taken together until they have this many rows, which repay loading du. */
enum { MIN_ROWS = 16 };
/* dW sums over samples, which would take a sum over the lanes for each entry. So there the lanes
 * hold two samples of each of several pose components, and two samples of a row are broadcast.
 * A CHUNK of components then fills CHUNK_VECTORS. */
enum { CHUNK = 8, CHUNK_VECTORS = 2 * CHUNK / LANES, CHUNK_ROWS = ROWS * SPAN / CHUNK_VECTORS };

typedef struct {
    ptrdiff_t count;      /* children */
    const float *weight;  /* (count, rows, in_dim) */
    float *d_weight;      /* the same */
    bool adds;            /* to d_weight, or else sets it */
    ptrdiff_t next_group; /* the floats to its d_weight, if the next visit takes it, and else 0 */
    const tile *operands; /* (tiles, operands, rows) */
    const tile **dots;    /* for each pass, (tiles, GROUP) of (2, parents), `dot_step` apart */
    float *pairs;         /* the poses of two samples as (count * in_dim, 2), `pair_step` apart */
    ptrdiff_t dot_step, pair_step;
    tile *d_votes; /* (the rows taken together, tiles) */
    tile *d_poses; /* (tiles, GROUP, in_dim) */
} Visit;

/* d_vote = the plain sum's gradient + over the passes (d_logit * V + coupling * g).
 * The coefficients are `at` that place in `dots`, and the next that are needed `ahead` of it. */
INLINE void d_vote_block(int size, const Visit *v, const tile *operand, ptrdiff_t Q, ptrdiff_t rows,
                         ptrdiff_t at, ptrdiff_t parents, ptrdiff_t ahead, int tiles,
                         tile *d_votes) {
    tile sum[ROWS];
    if (Q % 2) {
        const tile *plain = opaque(operand + (Q - 1) * rows);
        UNROLL FOR(r, size) copy(sum + r, plain + r);
    } else {
        UNROLL FOR(r, size) clear(sum + r);
    }
    _Pragma("GCC unroll 1") FOR(pass, Q / 2) UNROLL FOR(half, 2) {
        const tile *factor = opaque(operand + (2 * pass + half) * rows);
        const tile *dot = v->dots[pass] + at + (1 - half) * parents;
        fetch_soon(dot + ahead, TILE);
        UNROLL FOR(r, size) add_product(sum + r, dot, factor + r);
    }
    UNROLL FOR(r, size) copy(d_votes + r * tiles, sum + r);
}

/* du[k] += the sum over rows of W[row, k] * d_vote[row], for `size` components. */
INLINE void d_pose_block(int size, const float *weight, const tile *d_votes, ptrdiff_t rows,
                         ptrdiff_t K, int tiles, tile *d_pose) {
    tile sum[TOGETHER][ROWS];
    UNROLL FOR(t, tiles) UNROLL FOR(k, size) copy(sum[t] + k, d_pose + t * GROUP * K + k);
    _Pragma("GCC unroll 2") FOR(row, rows) {
        UNROLL FOR(k, size) UNROLL FOR(t, tiles)
            add_weighted(sum[t] + k, weight[row * K + k], d_votes + row * tiles + t);
    }
    UNROLL FOR(t, tiles) UNROLL FOR(k, size) copy(d_pose + t * GROUP * K + k, sum[t] + k);
}

INLINE vec splat_pair(const float *from) {
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    uint64_t pair;
    memcpy(&pair, from, sizeof pair);
    return (vec)(pair + (pairs){0});
}

/* dW[row, k] (+)= the sum over samples of d_vote[row] * u[k], for `size` by `width` entries. */
INLINE void d_weight_block(int size, const Visit *v, const tile *d_votes, int tiles,
                           const float *pairs, ptrdiff_t K, ptrdiff_t width, float *out) {
    typedef float chunk __attribute__((vector_size(4 * CHUNK), may_alias, aligned(4)));
    const int vectors = size * CHUNK_VECTORS;
    const bool adds = v->adds;
    vec sum[ROWS * SPAN + 1];
    UNROLL FOR(n, vectors) sum[n] = ZERO;
    sum[vectors] = ZERO;
    _Pragma("GCC unroll 2") for (int b = 0; b < tiles * TILE; b += 2, pairs += v->pair_step) {
        UNROLL FOR(r, size) {
            const vec d_vote = splat_pair((const float *)(d_votes + r * tiles) + b);
            UNROLL FOR(n, CHUNK_VECTORS)
                sum[r * CHUNK_VECTORS + n] += d_vote * load(pairs + n * LANES);
        }
    }
    if (K == CHUNK && vectors % 2 == 0) {
        UNROLL FOR(n, vectors / 2) {
            const vec total = fold(sum + 2 * n, 2);
            store(out + n * LANES, adds ? load(out + n * LANES) + total : total);
        }
        return;
    }
    float totals[CHUNK_ROWS * CHUNK + LANES];
    UNROLL FOR(n, (vectors + 1) / 2) store(totals + n * LANES, fold(sum + 2 * n, 2));
    FOR(r, size) {
        if (width == CHUNK) {
            chunk total = ((chunk *)totals)[r], *to = (chunk *)(out + r * K);
            if (adds) total += *to;
            *to = total;
        } else {
            FOR(k, width) out[r * K + k] = (adds ? out[r * K + k] : 0) + totals[r * CHUNK + k];
        }
    }
}

INLINE void visit_tiles(const Problem *p, const Visit *v, int tiles, ptrdiff_t K) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands, rows = M * D;
    const ptrdiff_t at_once = (MIN_ROWS + D - 1) / D;
    for (ptrdiff_t first = 0; first < M; first += at_once) FOR(i, v->count) {
        const ptrdiff_t parents = least(at_once, M - first), some = parents * D;
        const ptrdiff_t at = (i * rows + first * D) * K;
        /* Next comes another child, or the first child's next parents. */
        const ptrdiff_t ahead = i + 1 < v->count ? v->dot_step : parents - i * v->dot_step;
        /* Fetch a share of the next visit's coefficients, in the order in which they are stored. */
        const ptrdiff_t later = GROUP * v->dot_step + 2 * (first * v->count + i * parents);
        FOR(pass, Q / 2) fetch_later(v->dots[pass] + tiles * later, 2 * parents * tiles * TILE);

        IN_BLOCKS(ROWS, d, size, D, FOR(t, tiles) for (ptrdiff_t j = first; j < first + parents; j++)
            d_vote_block(size, v, v->operands + t * Q * rows + j * D + d, Q, rows,
                         (t * GROUP + i) * v->dot_step + j, M, ahead, tiles,
                         v->d_votes + ((j - first) * D + d) * tiles + t));
        IN_BLOCKS(ROWS / TOGETHER, k, size, K,
            d_pose_block(size, v->weight + at + k, v->d_votes, some, K, tiles,
                         v->d_poses + i * K + k));
        for (ptrdiff_t k = 0; k < K; k += CHUNK) IN_BLOCKS(CHUNK_ROWS, row, size, some, {
            const ptrdiff_t width = K % CHUNK ? least(CHUNK, K - k) : CHUNK;
            if (v->next_group)
                fetch_later(v->d_weight + v->next_group + at + row * K + k * size, size * width);
            d_weight_block(size, v, v->d_votes + row * tiles, tiles, v->pairs + 2 * (i * K + k), K,
                           width, v->d_weight + at + row * K + k);
        });
    }
}

/* `v` is a copy, so that the compiler knows that no store changes it. */
FUNCTION void visit(const Problem *p, const Visit v, ptrdiff_t tiles) {
    if (tiles == TOGETHER) WITH_IN_DIM(p, visit_tiles(p, &v, TOGETHER, K))
    else if (TOGETHER > 1) WITH_IN_DIM(p, visit_tiles(p, &v, 1, K))
}

/* Fill the visit's `pairs` for so many `samples`. Those beyond the `real` ones are zero. */
INLINE void pair_poses(const Visit *v, const float *from, ptrdiff_t stride, ptrdiff_t samples,
                       ptrdiff_t real, ptrdiff_t columns) {
    for (ptrdiff_t b = 0; b < samples; b += 2) {
        float *restrict to = v->pairs + b / 2 * v->pair_step;
        if (b + 1 < real) {
            const float *restrict even = from + b * stride, *restrict odd = even + stride;
            FOR(n, columns) to[2 * n] = even[n], to[2 * n + 1] = odd[n];
        } else {
            FOR(n, columns) to[2 * n] = b < real ? from[b * stride + n] : 0, to[2 * n + 1] = 0;
        }
    }
}

/* Where no coefficients were kept, find those of a visit's tile `t` anew, in `dots`. */
FUNCTION void vote_again(const Problem *p, const Visit *v, ptrdiff_t t, const tile *poses,
                         tile *dots) {
    const ptrdiff_t Q = p->operands, count = Q - Q % 2, rows = p->parents * p->out_dim;
    FOR(i, v->count) {
        tile *mine = dots + (t * GROUP + i) * v->dot_step;
        WITH_IN_DIM(p, vote_blocks(p, v->weight + i * rows * K, poses + i * K, K, false,
                                   v->operands + t * Q * rows, count, mine, false, (Waiting){0}))
        normalise(p, mine, count);
    }
}

FUNCTION bool wide_gradients(const Problem *p, Range children, float *d_poses, float *d_weight) {
    const ptrdiff_t M = p->parents, K = p->in_dim, Q = p->operands, rows = M * p->out_dim;
    const ptrdiff_t passes = Q / 2, stride = p->children * K;
    const bool votes_again = passes && !p->coefficients;
    Visit v = {.dot_step = (votes_again ? passes : 1) * 2 * M, .pair_step = 2 * (GROUP * K + CHUNK)};
    tile *operands = allocate_tiles(count_tiles(least(BLOCK, p->batch)) * Q * rows);
    tile *poses = allocate_tiles(GROUP * K);
    tile *dots = allocate_tiles(votes_again * TOGETHER * GROUP * v.dot_step);
    v.dots = malloc((size_t)(passes + 1) * sizeof(tile *));
    v.pairs = (float *)allocate_zeros(TOGETHER * v.pair_step / 2);
    v.d_votes = allocate_tiles(TOGETHER * (p->out_dim + MIN_ROWS));
    v.d_poses = allocate_tiles(TOGETHER * GROUP * K);
    const bool allocated = operands && poses && dots && v.dots && v.pairs && v.d_votes && v.d_poses;

    for (ptrdiff_t begin = 0; allocated && begin < p->batch; begin += BLOCK) {
        const Range samples = {begin, least(begin + BLOCK, p->batch)};
        pack_operands(p, samples, operands);
        for (ptrdiff_t first = children.begin; first < children.end; first += GROUP) {
            v.count = least(GROUP, children.end - first);
            v.weight = p->weight + first * rows * K, v.d_weight = d_weight + first * rows * K;
            for (ptrdiff_t b = begin; b < samples.end; b += TOGETHER * TILE) {
                const ptrdiff_t left = samples.end - b, tiles = least(TOGETHER, count_tiles(left));
                const ptrdiff_t start = b * stride + first * K, columns = v.count * K;
                const bool is_last = left <= tiles * TILE;
                const ptrdiff_t next =
                    is_last ? begin * stride + (first + GROUP) * K : start + tiles * TILE * stride;
                v.adds = b > 0 || p->adds_d_weight;
                v.next_group = is_last ? GROUP * rows * K : 0;
                v.operands = operands + (b - begin) / TILE * Q * rows;
                FOR(pass, passes) {
                    if (votes_again) v.dots[pass] = dots + pass * 2 * M;
                    else v.dots[pass] = (tile *)p->coefficients[pass] + kept_at(p, first, b);
                }
                if (votes_again) FOR(t, tiles) {
                    rows_to_tiles(p->poses + start + t * TILE * stride, stride, left - t * TILE,
                                  columns, poses);
                    vote_again(p, &v, t, poses, dots);
                }
                pair_poses(&v, p->poses + start, stride, tiles * TILE, left, columns);
                FOR(n, least(tiles * TILE, left)) {
                    fetch_later(p->poses + next + n * stride, columns);
                    fetch_later(d_poses + start + n * stride, columns);
                }
                memset(v.d_poses, 0, (size_t)(tiles * GROUP * K) * sizeof(tile));
                visit(p, v, tiles);
                FOR(t, tiles)
                    tiles_to_rows(v.d_poses + t * GROUP * K, stride, left - t * TILE, columns,
                                  d_poses + start + t * TILE * stride);
            }
        }
    }
    free(operands), free(poses), free(dots);
    free(v.dots), free(v.pairs), free(v.d_votes), free(v.d_poses);
    return allocated;
}
