/* What the forward and the backward of a pass share. Both go through the same stages:
 *
 *   1. per tile and chunk of children, a quadratic of each vote: its logit, or dr;
 *   2. per type, if positions compete, a sum over the windows that see each child;
 *   3. per tile and chunk, the moments of the votes: under the weights, or the logits' gradients;
 *   4. per tile, the sum of the chunks, and from it the results for each parent.
 *
 * `couplings` is (tiles, children, 1 + parents): the child's share, then exp(logit - its largest
 * logit in this window) for each parent. A coupling is their product. A uniform pass has shares
 * alone. */

enum { BLOCK = 16 };          /* children whose poses are at hand together */
enum { TASKS_PER_THREAD = 4 }; /* so that a slow core takes fewer */

/* Of each parent: constant + sum over d of (slope + curve * e) * e, where e = vote + offset. */
typedef struct {
    vec *constant, *offset, *slope, *curve;
} Quadratic;

/* Of each parent, under some weights w: the sums of w, w * worth, w * e and w * e * e. */
typedef struct {
    vec *mass, *worth, *first, *second;
} Sums;

typedef struct {
    Tiles t;
    ptrdiff_t chunks;
    vec *sums;          /* (tiles, chunks, sums_size), unless there is one chunk */
    vec *per_child[2];  /* (tiles, children), from stage 1 to the later ones */
    float *per_pose[2]; /* (batch, types, cells), within stage 2 */
    vec *d_logits;      /* (tiles, children, parents) */
    vec *d_total_worth; /* (tiles, parents) */
} Work;

/* A worker's scratch, and its task's children. */
typedef struct {
    ptrdiff_t tile, chunk, begin, end;
    Quadratic q;
    Sums sums;
    vec *poses, *activations, *values; /* of a block: (BLOCK, in_dim), (BLOCK), (BLOCK, parents) */
} Task;

INLINE ptrdiff_t wide_size(const Problem *p) { return p->parents * p->out_dim; }
INLINE ptrdiff_t sums_size(const Problem *p) { return 2 * p->parents + 2 * wide_size(p); }
INLINE Sums sums_at(const Problem *p, vec *at) {
    return (Sums){at, at + p->parents, at + 2 * p->parents, at + 2 * p->parents + wide_size(p)};
}
INLINE vec *couplings_of(const Problem *p, ptrdiff_t tile, ptrdiff_t child) {
    return (vec *)p->couplings + (tile * p->children + child) * couplings_per_child(p);
}

static void close_work(Work *w) {
    close_tiles(&w->t), free(w->sums);
    FOR(n, 2) free(w->per_child[n]), free(w->per_pose[n]);
}

FUNCTION bool open_work(Work *w, const Problem *p) {
    const ptrdiff_t of_block = BLOCK * (p->in_dim + 1 + p->parents) + LANES;
    const ptrdiff_t of_quadratic = p->parents + 3 * wide_size(p);
    if (!open_tiles(&w->t, p, of_quadratic + sums_size(p) + of_block)) return false;
    const ptrdiff_t wanted = p->threads > 1 ? parts(TASKS_PER_THREAD * p->threads, w->t.tiles) : 1;
    w->chunks = least(wanted, parts(p->children, BLOCK));
    w->sums = allocate(w->chunks > 1 ? w->t.tiles * w->chunks * sums_size(p) : 0);
    FOR(n, 2) {
        w->per_child[n] = allocate(w->t.tiles * p->children);
        w->per_pose[n] = malloc((size_t)(p->across ? p->batch * p->types * p->cells : 1) * 4);
        if (!w->per_child[n] || !w->per_pose[n]) return false;
    }
    return w->sums;
}

INLINE Task open_task(const Work *w, ptrdiff_t tile, ptrdiff_t chunk, ptrdiff_t worker) {
    const Problem *p = w->t.p;
    const ptrdiff_t blocks = parts(p->children, BLOCK);
    Task task = {tile, chunk, blocks * chunk / w->chunks * BLOCK,
                 least(blocks * (chunk + 1) / w->chunks * BLOCK, p->children)};
    vec *unused = w->t.scratch + worker * w->t.scratch_size;
    task.q.constant = carve(&unused, p->parents);
    task.q.offset = carve(&unused, wide_size(p));
    task.q.slope = carve(&unused, wide_size(p));
    task.q.curve = carve(&unused, wide_size(p));
    vec *own_sums = carve(&unused, sums_size(p));
    const ptrdiff_t shared_sums = (tile * w->chunks + chunk) * sums_size(p);
    task.sums = sums_at(p, w->chunks > 1 ? w->sums + shared_sums : own_sums);
    task.activations = carve(&unused, BLOCK);
    task.values = carve(&unused, BLOCK * p->parents);
    task.poses = unused;
    return task;
}

#define OVER_BLOCKS(task, first, count)                                                           \
    for (ptrdiff_t first = task.begin, count; (count = least(BLOCK, task.end - first)) > 0;       \
         first += BLOCK)

INLINE void read_poses(const Work *w, const Task *task, ptrdiff_t first, ptrdiff_t count) {
    FOR(i, count) read_pose(&w->t, task->tile, first + i, task->poses + i * w->t.p->in_dim);
}

/* Read a tile of a (rows, parents, out_dim) array, times a factor. */
FUNCTION void read_wide(const Problem *p, ptrdiff_t tile, const float *from, float factor,
                        vec *to) {
    read_tile(p, tile, from, wide_size(p), wide_size(p), to);
    if (factor != 1.0f) FOR(n, wide_size(p)) to[n] *= factor;
}

/* How many pairs on lies the weight that takes this one's place in the next round. */
INLINE ptrdiff_t next_parent(const Problem *p, ptrdiff_t j) {
    return j + 1 < p->parents ? 1 : (BLOCK - 1) * p->parents + 1;
}

INLINE void add_quadratic_piece(Piece piece, const Problem *p, const Task *task, ptrdiff_t first,
                                ptrdiff_t count, ptrdiff_t j) {
    const ptrdiff_t at = j * p->out_dim + start_of(piece), parents = p->parents, dim = p->in_dim;
    const vec *offset = task->q.offset + at, *poses = task->poses;
    vec *values = task->values + j, slope[PIECE], curve[PIECE];
    EACH(n, piece) slope[n] = task->q.slope[at + n], curve[n] = task->q.curve[at + n];
    FOR(i, count) {
        vec e[PIECE], halves[2] = {values[i * parents], ZERO};
        EACH(n, piece) e[n] = offset[n];
        add_vote(piece, p, poses + i * dim, (first + i) * parents + j, e);
        prefetch_weight(piece, p, (first + i) * parents + j, next_parent(p, j));
        EACH(n, piece) halves[n % 2] += (slope[n] + curve[n] * e[n]) * e[n];
        values[i * parents] = halves[0] + halves[1];
    }
}

/* Add the task's quadratic of each vote of a block, less its constant, to the task's values. */
FUNCTION void add_quadratics(const Work *w, const Task *task, ptrdiff_t first, ptrdiff_t count) {
    const Problem *p = w->t.p;
    read_poses(w, task, first, count);
    FOR(j, p->parents) OVER_PIECES(p, as_is, add_quadratic_piece, p, task, first, count, j)
}

INLINE void add_moments_piece(Piece piece, const Problem *p, const Task *task, ptrdiff_t first,
                              ptrdiff_t count, ptrdiff_t j) {
    const ptrdiff_t at = j * p->out_dim + start_of(piece), parents = p->parents, dim = p->in_dim;
    const vec *offset = task->q.offset + at, *poses = task->poses, *weights = task->values + j;
    vec sum[PIECE], squares[PIECE];
    EACH(n, piece) sum[n] = squares[n] = ZERO;
    FOR(i, count) {
        vec e[PIECE];
        EACH(n, piece) e[n] = offset[n];
        add_vote(piece, p, poses + i * dim, (first + i) * parents + j, e);
        prefetch_weight(piece, p, (first + i) * parents + j, next_parent(p, j));
        const vec weight = weights[i * parents];
        EACH(n, piece) {
            const vec weighted = weight * e[n];
            sum[n] += weight * e[n], squares[n] += weighted * e[n];
        }
    }
    EACH(n, piece) task->sums.first[at + n] += sum[n], task->sums.second[at + n] += squares[n];
}

/* Add to the first and second sums, with the task's offset, and its values as the weights. */
FUNCTION void add_moments(const Work *w, const Task *task, ptrdiff_t first, ptrdiff_t count) {
    const Problem *p = w->t.p;
    read_poses(w, task, first, count);
    FOR(j, p->parents) OVER_PIECES(p, as_is, add_moments_piece, p, task, first, count, j)
}

FUNCTION void add_masses(const Problem *p, const Task *task, ptrdiff_t count) {
    FOR(j, p->parents) {
        vec mass = ZERO;
        FOR(i, count) mass += task->values[i * p->parents + j];
        task->sums.mass[j] += mass;
    }
}

/* Stage 4's task: that of the tile's first chunk, with the sums of all chunks. */
INLINE Task join_chunks(const Work *w, ptrdiff_t tile, ptrdiff_t worker) {
    const Task task = open_task(w, tile, 0, worker);
    const ptrdiff_t size = sums_size(w->t.p);
    for (ptrdiff_t chunk = 1; chunk < w->chunks; chunk++)
        FOR(n, size) task.sums.mass[n] += task.sums.mass[chunk * size + n];
    return task;
}

/* For stage 2: each (tile, child) of one type. `at` is its place in `per_child`, and `origin` has
 * its lanes' places in `per_pose`, counted from that of the type. */
#define OVER_VIEWS(w, type, tile, at, origin)                                                     \
    FOR(tile, w->t.tiles)                                                                         \
    for (ptrdiff_t tap = 0, at = tile * p->children + type,                                       \
                   *origin = w->t.origins + tile * p->taps * LANES;                               \
         tap < p->taps; tap++, at += p->types, origin += LANES)

/* Return a type's part of a table, filled with a value. */
INLINE float *fill_type(const Problem *p, float *per_pose, ptrdiff_t type, float value) {
    float *own = per_pose + type * p->cells;
    FOR(sample, p->batch) FOR(cell, p->cells) own[sample * p->types * p->cells + cell] = value;
    return own;
}
