/* The sweep for a few samples, which would leave most lanes of the wide one idle.
 *
 * The lanes run along the weights as they lie in memory, against a pose repeated across a vector.
 * K such products fold into one vector of a vote's components. Couplings are found for LANES
 * children at once, one to a lane. So few votes are smaller than the weights, and are kept. */

static bool suits_narrow(const Problem *p) {
    const ptrdiff_t K = p->in_dim;
    return p->batch < TILE / 2 && p->batch < K && p->out_dim % LANES == 0 && K <= LANES &&
           (K == 4 || K == 8 || K == 16);
}

#define WITH_NARROW_IN_DIM(p, statement)                                                          \
    switch ((p)->in_dim) {                                                                        \
    case 4: { const int K = 4; statement; break; }                                                \
    case 8: if (LANES >= 8) { const int K = 8; statement; } break;                                \
    case 16: if (LANES >= 16) { const int K = 16; statement; } break;                             \
    }

/* Run `statement` with `n` equal to `count`, as a constant if that fills the lanes. */
#define WITH_COUNT(count, statement)                                                              \
    if ((count) == LANES) { const ptrdiff_t n = LANES; statement; }                               \
    else { const ptrdiff_t n = (count); statement; }

INLINE vec repeat_pose(const float *pose, int K) {
#if LANES == 16
    if (K == 4) return (vec)_mm512_broadcast_f32x4(_mm_loadu_ps(pose));
    if (K == 8) return (vec)_mm512_broadcast_f32x8(_mm256_loadu_ps(pose));
#elif LANES == 8
    if (K == 4) return (vec)_mm256_set_m128(_mm_loadu_ps(pose), _mm_loadu_ps(pose));
#endif
    return load(pose);
}

INLINE void narrow_vote_blocks(const float *weight, const float *poses, ptrdiff_t count,
                               ptrdiff_t rows, int K, float *votes) {
    FOR(i, count) {
        const vec pose = repeat_pose(poses + i * K, K);
        for (ptrdiff_t at = i * rows; at < (i + 1) * rows; at += LANES) {
            vec products[16];
            UNROLL FOR(k, K) products[k] = pose * load(weight + at * K + k * LANES);
            store(votes + at, fold(products, K));
        }
    }
}

/* Lane i of dots[j] becomes the dot product of `operand` with child i's vote for parent j. */
INLINE void narrow_dots(const float *votes, const float *operand, ptrdiff_t count, ptrdiff_t M,
                        ptrdiff_t D, vec *dots) {
    FOR(j, M) {
        vec sum[LANES];
        UNROLL FOR(i, LANES) sum[i] = ZERO;
        for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
            const vec own = load(operand + row);
            UNROLL FOR(i, LANES) if (i < count) sum[i] += own * load(votes + i * M * D + row);
        }
        dots[j] = lane_sums(sum);
    }
}

/* Return the votes of `count` children of sample b. Their dot products with Q operands go through
 * the normaliser into `dots`. */
FUNCTION const float *narrow_vote(const Problem *p, ptrdiff_t b, ptrdiff_t first, ptrdiff_t count,
                                  ptrdiff_t Q, vec *dots) {
    const ptrdiff_t M = p->parents, D = p->out_dim, rows = M * D, child = b * p->children + first;
    float *votes = p->votes + child * rows;
    if (!p->votes_filled) {
        WITH_NARROW_IN_DIM(p, narrow_vote_blocks(p->weight + first * rows * K,
                                                 p->poses + child * K, count, rows, K, votes))
    }
    FOR(q, Q) {
        const float *operand = p->operand + (q * p->batch + b) * rows;
        WITH_COUNT(count, narrow_dots(votes, operand, n, M, D, dots + q * M))
    }
    normalise_vectors(p, dots, Q);
    return votes;
}

/* Add the votes to `sums`, each times its lane of its parent's coefficients, if there are any. */
INLINE void narrow_add(const float *votes, const vec *coefficients, ptrdiff_t count, ptrdiff_t M,
                       ptrdiff_t D, float *sums) {
    const vec ones = splat(1.0f);
    FOR(j, M) for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
        const float *coefficient = (const float *)(coefficients ? coefficients + j : &ones);
        vec sum = ZERO;
        UNROLL FOR(i, count) sum += coefficient[i] * load(votes + i * M * D + row);
        store(sums + row, load(sums + row) + sum);
    }
}

FUNCTION bool narrow_sum_votes(const Problem *p, Range samples, Range children, float *out) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands, rows = M * D;
    vec *dots = allocate(Q * M);
    if (!dots) return false;
    const vec *coefficients = Q ? dots + (Q - 1) * M : NULL;
    FOR(at, (samples.end - samples.begin) * rows) out[samples.begin * rows + at] = 0;
    for (ptrdiff_t first = children.begin; first < children.end; first += LANES) {
        const ptrdiff_t count = least(LANES, children.end - first);
        for (ptrdiff_t b = samples.begin; b < samples.end; b++) {
            const float *votes = narrow_vote(p, b, first, count, Q, dots);
            WITH_COUNT(count, narrow_add(votes, coefficients, n, M, D, out + b * rows))
        }
    }
    free(dots);
    return true;
}

/* One sample's dW is written once. If it is too large to stay in the cache until the optimiser reads
 * it, it need not be read into the cache first. */
INLINE bool bypasses_cache(const Problem *p, const float *d_weight) {
    const bool is_large = p->children * p->parents * p->out_dim * p->in_dim >= 1 << 22;
    return LANES > 4 && p->batch == 1 && is_large && (uintptr_t)d_weight % sizeof(vec) == 0;
}

INLINE void store_past_cache(float *to, vec value) {
#if LANES == 16
    _mm512_stream_ps(to, (__m512)value);
#elif LANES == 8
    _mm256_stream_ps(to, (__m256)value);
#endif
}

/* Write the gradients of the votes of LANES children of sample b, as (LANES, rows). */
FUNCTION void narrow_vote_gradients(const Problem *p, ptrdiff_t b, const vec *dots, float *d_votes) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands, rows = M * D;
    const ptrdiff_t step = p->batch * rows;
    const float *operands = p->operand + b * rows;
    FOR(j, M) for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
        vec sum[LANES];
        UNROLL FOR(i, LANES) sum[i] = Q % 2 ? load(operands + (Q - 1) * step + row) : ZERO;
        FOR(q, Q - Q % 2) {
            const vec operand = load(operands + q * step + row);
            const float *coefficient = (const float *)(dots + (q ^ 1) * M + j);
            UNROLL FOR(i, LANES) sum[i] += coefficient[i] * operand;
        }
        UNROLL FOR(i, LANES) store(d_votes + i * rows + row, sum[i]);
    }
}

typedef enum { WRITE, ADD, BYPASS } Writing;

/* Write du and dW of one child of one sample. */
INLINE void narrow_child_gradients(const float *weight, const float *own_pose, const float *d_votes,
                                   ptrdiff_t rows, int K, Writing writing, float *d_pose,
                                   float *d_weight) {
    const vec pose = repeat_pose(own_pose, K);
    vec terms[4] = {ZERO, ZERO, ZERO, ZERO};
    for (ptrdiff_t row = 0; row < rows; row += LANES) {
        const vec d_vote = load(d_votes + row);
        UNROLL FOR(k, K) {
            const ptrdiff_t at = row * K + k * LANES;
            vec stretched = ZERO;
            UNROLL FOR(n, LANES) stretched[n] = d_vote[(k * LANES + n) / K];
            terms[k % 4] += stretched * load(weight + at);
            if (writing == BYPASS) store_past_cache(d_weight + at, stretched * pose);
            else if (writing == ADD) store(d_weight + at, load(d_weight + at) + stretched * pose);
            else store(d_weight + at, stretched * pose);
        }
    }
    const vec total = terms[0] + terms[1] + terms[2] + terms[3];
    UNROLL FOR(k, K) {
        float sum = 0;
        UNROLL FOR(n, LANES / K) sum += total[n * K + k];
        d_pose[k] = sum;
    }
}

INLINE void narrow_group_gradients(const Problem *p, ptrdiff_t b, Range children, int K,
                                   Writing writing, const float *d_votes, float *d_poses,
                                   float *d_weight) {
    const ptrdiff_t rows = p->parents * p->out_dim;
    for (ptrdiff_t i = children.begin; i < children.end; i++, d_votes += rows) {
        const ptrdiff_t pose = (b * p->children + i) * K, weight = i * rows * K;
        narrow_child_gradients(p->weight + weight, p->poses + pose, d_votes, rows, K, writing,
                               d_poses + pose, d_weight + weight);
    }
}

FUNCTION bool narrow_gradients(const Problem *p, Range children, float *d_poses, float *d_weight) {
    const ptrdiff_t paired = p->operands - p->operands % 2;
    const bool bypasses = bypasses_cache(p, d_weight);
    vec *dots = allocate(paired * p->parents + p->parents * p->out_dim);
    if (!dots) return false;
    float *d_votes = (float *)(dots + paired * p->parents);
    for (ptrdiff_t first = children.begin; first < children.end; first += LANES) {
        const Range group = {first, least(first + LANES, children.end)};
        FOR(b, p->batch) {
            narrow_vote(p, b, first, group.end - first, paired, dots);
            narrow_vote_gradients(p, b, dots, d_votes);
#define BY(writing)                                                                               \
    WITH_NARROW_IN_DIM(p, narrow_group_gradients(p, b, group, K, writing, d_votes, d_poses, d_weight))
            if (bypasses) BY(BYPASS) else if (b) BY(ADD) else BY(WRITE)
#undef BY
        }
    }
#if LANES > 4
    if (bypasses) _mm_sfence();
#endif
    free(dots);
    return true;
}
