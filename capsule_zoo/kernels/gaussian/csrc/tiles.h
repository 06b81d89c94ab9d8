/* A tile is LANES rows. Lanes past the last row repeat its poses, with an activation of zero. */

typedef struct {
    const Problem *p;
    ptrdiff_t tiles;
    ptrdiff_t *origins; /* (tiles, taps, LANES): the place in `poses` of a lane's child of type 0 */
    ptrdiff_t scratch_size;
    vec *scratch; /* (threads, scratch_size) */
} Tiles;

INLINE ptrdiff_t parts(ptrdiff_t count, ptrdiff_t size) { return (count + size - 1) / size; }
INLINE ptrdiff_t live_rows(const Problem *p, ptrdiff_t tile) {
    return least(LANES, p->rows - tile * LANES);
}
INLINE void clear(vec *values, ptrdiff_t count) { FOR(n, count) values[n] = ZERO; }

/* Return false when out of memory. */
static bool open_tiles(Tiles *t, const Problem *p, ptrdiff_t scratch_size) {
    *t = (Tiles){p, (p->rows + LANES - 1) / LANES, NULL, scratch_size, NULL};
    t->origins = malloc((size_t)(t->tiles * p->taps * LANES) * sizeof *t->origins);
    t->scratch = allocate(p->threads * scratch_size);
    if (!t->origins || !t->scratch) return false;
    FOR(slot, t->tiles * LANES) {
        const ptrdiff_t row = slot < p->rows ? slot : p->rows - 1;
        const ptrdiff_t first = row / p->positions * p->types * p->cells;
        const int64_t *window = p->windows ? p->windows + row % p->positions * p->taps : NULL;
        ptrdiff_t *origin = t->origins + slot / LANES * p->taps * LANES + slot % LANES;
        FOR(tap, p->taps) origin[tap * LANES] = first + (window ? window[tap] : 0);
    }
    return true;
}

static void close_tiles(Tiles *t) { free(t->origins), free(t->scratch); }

INLINE const ptrdiff_t *origins_of(const Tiles *t, ptrdiff_t tile, ptrdiff_t tap) {
    return t->origins + (tile * t->p->taps + tap) * LANES;
}

/* Hand out the next `count` vectors of a worker's scratch. */
INLINE vec *carve(vec **unused, ptrdiff_t count) { return (*unused += count) - count; }

/* Read a tile's share of some columns of an array with `stride` to a row. NULL reads as zeros. */
INLINE void read_tile(const Problem *p, ptrdiff_t tile, const float *from, ptrdiff_t stride,
                      ptrdiff_t columns, vec *to) {
    if (!from) clear(to, columns);
    else rows_to_lanes(from + tile * LANES * stride, stride, live_rows(p, tile), columns, to, 1);
}

FUNCTION void write_tile(const Problem *p, ptrdiff_t tile, float *to, ptrdiff_t stride,
                         ptrdiff_t columns, const vec *from) {
    if (!to) return;
    const ptrdiff_t rows = live_rows(p, tile);
    ptrdiff_t column = 0;
    for (to += tile * LANES * stride; column + LANES <= columns; column += LANES) {
        vec v[LANES];
        UNROLL FOR(n, LANES) v[n] = from[column + n];
        transpose(v);
        UNROLL FOR(n, LANES) if (n < rows) store(to + n * stride + column, v[n]);
    }
    for (; column < columns; column++) FOR(n, rows) to[n * stride + column] = from[column][n];
}

/* Add the sum of each vector's lanes to a float, or at first store it there. */
FUNCTION void add_lane_sums(const vec *from, ptrdiff_t count, float *to, bool is_first) {
    for (ptrdiff_t at = 0; at < count; at += LANES) {
        vec v[LANES];
        UNROLL FOR(n, LANES) v[n] = at + n < count ? from[at + n] : ZERO;
        const vec sums = lane_sums(v);
        if (at + LANES <= count) store(to + at, is_first ? sums : sums + load(to + at));
        else FOR(n, count - at) to[at + n] = is_first ? sums[n] : sums[n] + to[at + n];
    }
}

FUNCTION void read_activations(const Problem *p, ptrdiff_t tile, ptrdiff_t first, ptrdiff_t count,
                               vec *to) {
    if (p->activation) {
        read_tile(p, tile, p->activation + first, p->children, count, to);
        return;
    }
    vec live = ZERO;
    FOR(n, live_rows(p, tile)) live[n] = 1.0f;
    FOR(i, count) to[i] = live;
}

/* Read a child's pose through its window. Up to LANES vectors after the pose are overwritten. */
FUNCTION void read_pose(const Tiles *t, ptrdiff_t tile, ptrdiff_t child, vec *to) {
    const Problem *p = t->p;
    const ptrdiff_t *origin = origins_of(t, tile, child / p->types), dim = p->in_dim;
    const ptrdiff_t type = child % p->types * p->cells, end = p->batch * p->types * p->cells * dim;
    for (ptrdiff_t k = 0; k < dim; k += LANES) {
        vec v[LANES];
        UNROLL FOR(n, LANES) {
            const ptrdiff_t at = (origin[n] + type) * dim + k;
            if (__builtin_expect(at + LANES <= end, true)) {
                v[n] = load(p->poses + at);
            } else {
                float last[LANES] = {0};
                memcpy(last, p->poses + at, (size_t)(end - at) * sizeof(float));
                v[n] = load(last);
            }
        }
        transpose(v);
        UNROLL FOR(n, LANES) to[k + n] = v[n];
    }
}

FUNCTION void add_to_d_pose(const Tiles *t, ptrdiff_t tile, ptrdiff_t child, const vec *from) {
    const Problem *p = t->p;
    const ptrdiff_t *origin = origins_of(t, tile, child / p->types), dim = p->in_dim;
    const ptrdiff_t type = child % p->types * p->cells;
    for (ptrdiff_t k = 0; k < dim; k += LANES) {
        vec v[LANES];
        UNROLL FOR(n, LANES) v[n] = k + n < dim ? from[k + n] : ZERO;
        transpose(v);
        FOR(n, live_rows(p, tile)) {
            float *to = p->d_poses + (origin[n] + type) * dim + k;
            if (k + LANES <= dim) store(to, load(to) + v[n]);
            else FOR(column, dim - k) to[column] += v[n][column];
        }
    }
}
