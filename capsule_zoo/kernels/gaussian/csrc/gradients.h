/* du, dW and the shift's gradient, from the terms of all passes. A task takes all the children of
 * some types, so no other writes to its poses' gradients or to its weights'. */

enum { BAND = 32 / LANES }; /* tiles that are added up before each sum across the lanes */
enum { GROUP = 18 };        /* the most children whose poses are at hand together */

typedef struct {
    Tiles t;
    ptrdiff_t tasks, terms;
} Gradients;

typedef float quad __attribute__((vector_size(16), may_alias, aligned(4)));

INLINE void find_d_vote_piece(Piece piece, const Gradients *g, ptrdiff_t tile, ptrdiff_t child,
                              ptrdiff_t j, const vec *pose, vec *d_vote) {
    const Problem *p = g->t.p;
    vec vote[PIECE], sum[PIECE];
    EACH(n, piece) vote[n] = sum[n] = ZERO;
    add_vote(piece, p, pose, child * p->parents + j, vote);
    const ptrdiff_t weight_at = weights_of(p, p->term[0], tile, child) + j - (vec *)p->term[0];
    const ptrdiff_t line_at = lines_of(p, p->term[0], tile, j) + start_of(piece) - (vec *)p->term[0];
    FOR(index, g->terms) {
        const vec *term = (const vec *)p->term[index], *line = term + line_at;
        const vec weight = term[weight_at], *slope = line + p->out_dim;
        __builtin_prefetch(term + weight_at + 1);
        EACH(n, piece) sum[n] += weight * (line[n] + slope[n] * vote[n]);
    }
    EACH(n, piece) d_vote[start_of(piece) + n] = sum[n];
}

INLINE void add_d_pose_piece(Piece piece, const vec *d_vote, const float *weight, vec *d_pose) {
    vec sum[PIECE];
    EACH(n, piece) sum[n] = d_pose[start_of(piece) + n];
    add_product(piece, d_vote, weight, sum);
    EACH(n, piece) d_pose[start_of(piece) + n] = sum[n];
}

/* to[a * width + b] gets the sum over lanes and over n of x[n * height + a] * y[n * width + b].
 * Reads up to four vectors past the ends of x and y. */
INLINE void add_outer_products(const vec *x, ptrdiff_t height, const vec *y, ptrdiff_t width,
                               ptrdiff_t count, float *to, bool is_first) {
    enum { TALL = LANES / 4 };
    for (ptrdiff_t a = 0; a < height; a += TALL) for (ptrdiff_t b = 0; b < width; b += 4) {
        vec sum[LANES];
        UNROLL FOR(at, LANES) sum[at] = ZERO;
        FOR(n, count) UNROLL FOR(r, TALL) UNROLL FOR(c, 4)
            sum[4 * r + c] += x[n * height + a + r] * y[n * width + b + c];
        float totals[LANES];
        store(totals, lane_sums(sum));
        UNROLL FOR(r, TALL) if (a + r < height) {
            float *row = to + (a + r) * width + b;
            if (b + 4 <= width)
                *(quad *)row = *(quad *)(totals + 4 * r) + (is_first ? (quad){0} : *(quad *)row);
            else FOR(c, width - b) row[c] = totals[4 * r + c] + (is_first ? 0.0f : row[c]);
        }
    }
}

/* Everything for one child and parent, on `count` tiles from `tile`. */
FUNCTION void differentiate_pair(const Gradients *g, ptrdiff_t tile, ptrdiff_t count, ptrdiff_t child,
                                 ptrdiff_t j, const vec *poses, vec *d_poses, vec *d_votes) {
    const Problem *p = g->t.p;
    const ptrdiff_t in = p->in_dim, out = p->out_dim, side = p->side, pair = child * p->parents + j;
    const float *weight = p->weight + pair * transform_size(p);
    float *d_weight = p->d_weight + pair * transform_size(p);
    for (ptrdiff_t at = transform_size(p); at < 2 * transform_size(p); at += 16)
        __builtin_prefetch(weight + at), __builtin_prefetch(d_weight + at, 1);
    FOR(n, count) {
        vec *d_vote = d_votes + n * out;
        OVER_PIECES(p, as_is, find_d_vote_piece, g, tile + n, child, j, poses + n * in, d_vote)
    }
    FOR(n, count) OVER_PIECES(p, turned, add_d_pose_piece, d_votes + n * out, weight, d_poses + n * in)
    if (side == 4) add_outer_products(poses, 4, d_votes, 4, count * 4, d_weight, tile == 0);
    else if (side > 1) add_outer_products(poses, side, d_votes, side, count * side, d_weight, tile == 0);
    else add_outer_products(d_votes, out, poses, in, count, d_weight, tile == 0);
    if (!p->shift) return;
    FOR(n, count - 1) FOR(d, out) d_votes[d] += d_votes[(n + 1) * out + d];
    add_lane_sums(d_votes, out, p->d_shift + pair * out, tile == 0);
}

FUNCTION void differentiate_types(void *work, ptrdiff_t task, ptrdiff_t worker) {
    const Gradients *g = work;
    const Problem *p = g->t.p;
    const ptrdiff_t type = p->types * task / g->tasks, types = p->types * (task + 1) / g->tasks - type;
    const ptrdiff_t of_type = p->cells * p->in_dim, of_child = BAND * p->in_dim;
    FOR(sample, p->batch)
        memset(p->d_poses + (sample * p->types + type) * of_type, 0, (size_t)(types * of_type) * 4);
    vec *unused = g->t.scratch + worker * g->t.scratch_size;
    clear(unused, g->t.scratch_size);
    vec *d_votes = carve(&unused, BAND * p->out_dim), *d_poses = carve(&unused, GROUP * of_child);
    vec *poses = unused;
    const ptrdiff_t own = types * p->taps, groups = parts(own, GROUP);
    FOR(group, groups) {
        const ptrdiff_t first = own * group / groups, size = own * (group + 1) / groups - first;
        ptrdiff_t children[GROUP];
        FOR(i, size) children[i] = (first + i) / types * p->types + type + (first + i) % types;
        for (ptrdiff_t tile = 0; tile < g->t.tiles; tile += BAND) {
            const ptrdiff_t count = least(BAND, g->t.tiles - tile);
            FOR(i, size) FOR(n, count)
                read_pose(&g->t, tile + n, children[i], poses + i * of_child + n * p->in_dim);
            clear(d_poses, size * of_child);
            FOR(j, p->parents) FOR(i, size)
                differentiate_pair(g, tile, count, children[i], j, poses + i * of_child,
                                   d_poses + i * of_child, d_votes);
            FOR(i, size) FOR(n, count)
                add_to_d_pose(&g->t, tile + n, children[i], d_poses + i * of_child + n * p->in_dim);
        }
    }
}

static bool gradients(const Problem *p) {
    Gradients g = {0};
    const bool has_memory = open_tiles(&g.t, p, BAND * (p->out_dim + 2 * GROUP * p->in_dim) + LANES);
    while (g.terms < MAX_TERMS && p->term[g.terms]) g.terms++;
    /* Each group reads all the terms' lines, so a task has a whole one if the threads allow. */
    const ptrdiff_t groups = p->children / GROUP, most = TASKS_PER_THREAD * p->threads;
    g.tasks = groups < p->threads ? p->threads : groups < most ? groups / p->threads * p->threads : most;
    if (g.tasks > p->types) g.tasks = p->types;
    if (has_memory) run_tasks(p, differentiate_types, &g, g.tasks);
    close_tiles(&g.t);
    return has_memory;
}
