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

INLINE vec repeat_pose(const float *pose, int K) {
    vec repeated = ZERO;
    UNROLL FOR(n, LANES) repeated[n] = pose[n % K];
    return repeated;
}

INLINE void narrow_vote_blocks(const float *weight, const float *poses, ptrdiff_t count,
                               ptrdiff_t rows, int K, float *votes) {
    FOR(i, count) {
        const vec pose = repeat_pose(poses + i * K, K);
        for (ptrdiff_t at = i * rows; at < (i + 1) * rows; at += LANES) {
            vec products[16];
            fetch_soon(weight + at * K + AHEAD, K * LANES);
            UNROLL FOR(k, K) products[k] = pose * load(weight + at * K + k * LANES);
            store(votes + at, fold(products, K));
        }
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
    FOR(q, Q) FOR(j, M) {
        vec sum[LANES];
        UNROLL FOR(i, LANES) sum[i] = ZERO;
        for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
            const vec operand = load(p->operand + (q * p->batch + b) * rows + row);
            UNROLL FOR(i, LANES) if (i < count) sum[i] += operand * load(votes + i * rows + row);
        }
        dots[q * M + j] = lane_sums(sum);
    }
    normalise_vectors(p, dots, Q);
    return votes;
}

FUNCTION bool narrow_sum_votes(const Problem *p, Range samples, Range children, float *out) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands, rows = M * D;
    vec *dots = allocate(Q * M);
    if (!dots) return false;
    FOR(at, (samples.end - samples.begin) * rows) out[samples.begin * rows + at] = 0;
    for (ptrdiff_t first = children.begin; first < children.end; first += LANES) {
        const ptrdiff_t count = least(LANES, children.end - first);
        for (ptrdiff_t b = samples.begin; b < samples.end; b++) {
            const float *votes = narrow_vote(p, b, first, count, Q, dots);
            FOR(j, M) for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
                const vec coefficient = Q ? dots[(Q - 1) * M + j] : splat(1.0f);
                vec sum = ZERO;
                FOR(i, count) sum += coefficient[i] * load(votes + i * rows + row);
                store(out + b * rows + row, load(out + b * rows + row) + sum);
            }
        }
    }
    free(dots);
    return true;
}

/* One sample's dW is written once, so one too large for L2 need not be read into it first. */
INLINE bool bypasses_cache(const Problem *p, const float *d_weight) {
    const bool is_large = p->children * p->parents * p->out_dim * p->in_dim >= 1 << 20;
    return LANES > 4 && p->batch == 1 && is_large && (uintptr_t)d_weight % sizeof(vec) == 0;
}

INLINE void store_past_cache(float *to, vec value) {
#if LANES == 16
    _mm512_stream_ps(to, (__m512)value);
#elif LANES == 8
    _mm256_stream_ps(to, (__m256)value);
#endif
}

/* Write du and dW of one child of sample b. Its couplings are in `lane` of `dots`. */
INLINE void narrow_child_gradients(const Problem *p, ptrdiff_t b, ptrdiff_t child, const vec *dots,
                                   ptrdiff_t lane, int K, bool bypasses, float *d_poses,
                                   float *d_weight) {
    const ptrdiff_t M = p->parents, D = p->out_dim, Q = p->operands, rows = M * D;
    const vec pose = repeat_pose(p->poses + (b * p->children + child) * K, K);
    vec terms[4] = {ZERO, ZERO, ZERO, ZERO};
    FOR(j, M) for (ptrdiff_t row = j * D; row < (j + 1) * D; row += LANES) {
        const float *operand = p->operand + b * rows + row;
        vec d_vote = Q % 2 ? load(operand + (Q - 1) * p->batch * rows) : ZERO;
        FOR(q, Q - Q % 2) d_vote += dots[(q ^ 1) * M + j][lane] * load(operand + q * p->batch * rows);
        const ptrdiff_t start = (child * rows + row) * K;
        fetch_soon(p->weight + start + AHEAD, K * LANES);
        if (!bypasses) fetch_soon(d_weight + start + AHEAD, K * LANES);
        UNROLL FOR(k, K) {
            const ptrdiff_t at = start + k * LANES;
            vec stretched = ZERO;
            UNROLL FOR(n, LANES) stretched[n] = d_vote[(k * LANES + n) / K];
            terms[k % 4] += stretched * load(p->weight + at);
            if (bypasses) store_past_cache(d_weight + at, stretched * pose);
            else store(d_weight + at, (b ? load(d_weight + at) : ZERO) + stretched * pose);
        }
    }
    const vec total = terms[0] + terms[1] + terms[2] + terms[3];
    UNROLL FOR(k, K) {
        float sum = 0;
        UNROLL FOR(n, LANES / K) sum += total[n * K + k];
        d_poses[(b * p->children + child) * K + k] = sum;
    }
}

FUNCTION bool narrow_gradients(const Problem *p, Range children, float *d_poses, float *d_weight) {
    const ptrdiff_t paired = p->operands - p->operands % 2;
    const bool bypasses = bypasses_cache(p, d_weight);
    vec *dots = allocate(paired * p->parents);
    if (!dots) return false;
    for (ptrdiff_t first = children.begin; first < children.end; first += LANES) {
        const ptrdiff_t count = least(LANES, children.end - first);
        FOR(b, p->batch) {
            narrow_vote(p, b, first, count, paired, dots);
            WITH_NARROW_IN_DIM(p, FOR(i, count)
                narrow_child_gradients(p, b, first + i, dots, i, K, bypasses, d_poses, d_weight))
        }
    }
#if LANES > 4
    if (bypasses) _mm_sfence();
#endif
    free(dots);
    return true;
}
