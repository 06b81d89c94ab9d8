/* A tile is one number for each of TILE samples, in SPAN vectors. Where a multiply-add cannot
 * broadcast its own operand, a SPAN of 2 halves the loads of weights, which set the pace. */

enum { TILE = SPAN * LANES };
typedef struct {
    vec part[SPAN];
} tile;

#define PARTS(s) UNROLL FOR(s, SPAN)

/* Cover [0, count) with `statement`, which sees a start `at` and a compile-time `size` of at most
 * `most`. Constant sizes are what lets the compiler keep an array of accumulators in registers. */
#define IN_BLOCKS(most, at, size, count, statement)                                               \
    do {                                                                                          \
        ptrdiff_t at = 0;                                                                         \
        BLOCKS_OF(most, at, size, count, statement)                                               \
        if (most > 8) BLOCKS_OF(8, at, size, count, statement)                                    \
        if (most > 2) BLOCKS_OF(most > 4 ? 4 : 2, at, size, count, statement)                     \
        BLOCKS_OF(1, at, size, count, statement)                                                  \
    } while (0)
#define BLOCKS_OF(n, at, size, count, statement)                                                  \
    for (; at + (n) <= (count); at += (n)) {                                                      \
        const int size = (n);                                                                     \
        statement;                                                                                \
    }

INLINE void add_weighted(tile *sum, float weight, const tile *value) {
    PARTS(s) sum->part[s] += weight * value->part[s];
}

INLINE void add_product(tile *sum, const tile *a, const tile *b) {
    PARTS(s) sum->part[s] += a->part[s] * b->part[s];
}

/* Vector by vector, since compilers copy a whole struct in narrow pieces. */
INLINE void copy(tile *to, const tile *from) { PARTS(s) to->part[s] = from->part[s]; }
INLINE void clear(tile *to) { PARTS(s) to->part[s] = ZERO; }

/* How many floats ahead the weights are fetched: enough for them to come from main memory. */
enum { AHEAD = 384 };

/* Fetch into L1 what is about to be used, and into L2 what comes later. Any address will do. */
INLINE void fetch_soon(const void *from, ptrdiff_t floats) {
    for (ptrdiff_t at = 0; at < floats; at += 16) __builtin_prefetch((const float *)from + at, 0, 3);
}

INLINE void fetch_later(const void *from, ptrdiff_t floats) {
    for (ptrdiff_t at = 0; at < floats; at += 16) __builtin_prefetch((const float *)from + at, 0, 2);
}

/* Hide a pointer's origin. GCC would else keep a register, or a spill, for each offset from it. */
INLINE const tile *opaque(const tile *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

static tile *allocate_tiles(ptrdiff_t count) { return (tile *)allocate(count * SPAN); }

static tile *allocate_zeros(ptrdiff_t count) {
    tile *tiles = allocate_tiles(count);
    return tiles ? memset(tiles, 0, (size_t)count * sizeof(tile)) : NULL;
}

/* Turn up to TILE rows into one tile for each column. Lanes without a row hold zero. */
INLINE void rows_to_tiles(const float *from, ptrdiff_t stride, ptrdiff_t rows, ptrdiff_t columns,
                          tile *to) {
    FOR(s, SPAN) {
        const ptrdiff_t count = least(LANES, rows - s * LANES);
        rows_to_lanes(count > 0 ? from + s * LANES * stride : from, stride, count, columns,
                      to->part + s, SPAN);
    }
}

FUNCTION void tiles_to_rows(const tile *from, ptrdiff_t stride, ptrdiff_t rows, ptrdiff_t columns,
                            float *to) {
    FOR(s, SPAN) {
        const ptrdiff_t first = s * LANES, count = least(LANES, rows - first);
        ptrdiff_t column = 0;
        for (; column + LANES <= columns; column += LANES) {
            vec v[LANES];
            UNROLL FOR(n, LANES) v[n] = from[column + n].part[s];
            transpose(v);
            UNROLL FOR(n, LANES) if (n < count) store(to + (first + n) * stride + column, v[n]);
        }
        for (; column < columns; column++)
            FOR(n, count) to[(first + n) * stride + column] = from[column].part[s][n];
    }
}
