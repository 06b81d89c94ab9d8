/* The squashes that keep a capsule's direction, v = gain(n) * s with n = |s|, LANES capsules at a
 * time. The formulas are those of curves.py. */

/* As functional.length. */
INLINE vec floored_root(vec squared) {
    UNROLL FOR(n, LANES) squared[n] = __builtin_sqrtf(squared[n] + 1e-12f);
    return squared;
}

/* 1 - exp(-x) for x >= 0, by its series where the difference would cancel. */
INLINE vec saturate(vec x) {
    vec series = splat(1.0f);
    UNROLL for (int term = 7; term > 1; term--) series = 1.0f - series * x * (1.0f / term);
    return choose(x < splat(0.35f), series * x, 1.0f - exp_nonpositive(-x));
}

typedef struct {
    vec value, slope; /* gain(n), and its derivative divided by n */
} Gain;

INLINE Gain gain_at(Curve curve, vec n) {
    vec length, growth; /* of the result, and its derivative */
    switch (curve.shape) {
    case RATIONAL: {
        const vec inverse = 1.0f / (curve.knee + n * n);
        return (Gain){n * inverse, (curve.knee - n * n) * inverse * inverse / n};
    }
    case EXPONENTIAL: length = saturate(n), growth = exp_nonpositive(-n); break;
    case TANH:
        length = saturate(n + n), length /= 2.0f - length, growth = 1.0f - length * length;
        break;
    case CONSTANT: length = splat(1.0f), growth = ZERO; break;
    default: return (Gain){splat(1.0f), ZERO};
    }
    const vec inverse = 1.0f / n, value = length * inverse;
    return (Gain){value, (growth - value) * inverse * inverse};
}

/* Lane n is the dot product of capsule n of a and of b. Its terms are added in the same order
 * whatever the `count`, so that a sample's result does not depend on its place in the batch. */
INLINE vec capsule_dots(const float *a, const float *b, ptrdiff_t count, ptrdiff_t dim) {
    if (dim == 8 || dim == 16) {
        vec products[16];
        if (count == LANES) {
            UNROLL FOR(n, dim) products[n] = load(a + n * LANES) * load(b + n * LANES);
        } else {
            FOR(n, dim) products[n] = ZERO;
            FOR(n, count * dim) products[n / LANES][n % LANES] = a[n] * b[n];
        }
        return dim == 8 ? fold(products, 8) : fold(products, 16);
    }
    float dots[LANES] = {0};
    FOR(n, count) FOR(d, dim) dots[n] += a[n * dim + d] * b[n * dim + d];
    return load(dots);
}

INLINE void squash_some(const Squashing *job, ptrdiff_t first, ptrdiff_t count, ptrdiff_t dim) {
    const float *restrict s = job->inputs + first * dim;
    const vec squared = capsule_dots(s, s, count, dim);
    const Gain gain = gain_at(job->curve, floored_root(squared));
    vec length = ZERO;
    if (job->lengths || job->d_lengths) length = floored_root(gain.value * squared * gain.value);
    if (!job->d_inputs) {
        float *restrict v = job->poses + first * dim;
        FOR(n, count) FOR(d, dim) v[n * dim + d] = gain.value[n] * s[n * dim + d];
        if (job->lengths) FOR(n, count) job->lengths[first + n] = length[n];
        return;
    }
    /* ds = gain * dv + along * s. The lengths' gradient adds to dv a multiple of s. */
    const float *restrict dv = job->d_poses + first * dim;
    float *restrict ds = job->d_inputs + first * dim;
    vec along = ZERO;
    if (job->curve.shape != LINEAR) along = gain.slope * capsule_dots(s, dv, count, dim);
    if (job->d_lengths) {
        vec d_length = ZERO;
        FOR(n, count) d_length[n] = job->d_lengths[first + n];
        along += d_length * gain.value / length * (gain.value + gain.slope * squared);
    }
    FOR(n, count) FOR(d, dim)
        ds[n * dim + d] = gain.value[n] * dv[n * dim + d] + along[n] * s[n * dim + d];
}

FUNCTION void squash(const Squashing *job, Range capsules) {
    ptrdiff_t first = capsules.begin;
    for (; first + LANES <= capsules.end; first += LANES) {
        if (job->dim == 8) squash_some(job, first, LANES, 8);
        else if (job->dim == 16) squash_some(job, first, LANES, 16);
        else squash_some(job, first, LANES, job->dim);
    }
    if (first < capsules.end) squash_some(job, first, capsules.end - first, job->dim);
}
