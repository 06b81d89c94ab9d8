/* Products of bfloat16 numbers, summed in float32. A "float" here may hold two such numbers, which
 * are neighbours along in_dim, and one instruction then does the work of two multiply-adds.
 * They are in assembly, so that one build of the kernels serves processors with and without them. */
#if LANES == 16 && HAS_BFLOAT16

INLINE bool rounds_votes(const Problem *p) {
    return p->rounds_votes && (p->in_dim == 8 || p->in_dim == 16);
}

INLINE void add_paired(tile *sum, const float *weights, const tile *values) {
    __asm__("vdpbf16ps %2%{1to16%}, %1, %0"
            : "+v"(sum->part[0])
            : "v"(values->part[0]), "m"(*weights));
}

INLINE vec round_vectors(vec low, vec high) {
    vec pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
    return pairs;
}

#else

INLINE bool rounds_votes(const Problem *p) { return false; }
INLINE void add_paired(tile *sum, const float *weights, const tile *values) {}
INLINE vec round_vectors(vec low, vec high) { return ZERO; }

#endif

/* Round `count` floats to half as many pairs. `to` needs room for a whole last vector. */
INLINE void round_to_pairs(const float *from, ptrdiff_t count, float *to) {
    ptrdiff_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES)
        store(to + at / 2, round_vectors(load(from + at), load(from + at + LANES)));
    if (at == count) return;
    float rest[2 * LANES] = {0};
    memcpy(rest, from + at, (size_t)(count - at) * sizeof(float));
    store(to + at / 2, round_vectors(load(rest), load(rest + LANES)));
}
