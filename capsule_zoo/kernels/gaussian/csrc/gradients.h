/* du, dW and the shift's gradient, from the terms of all passes. A task takes all the children of
 * some types, so no other writes to its poses' gradients or to its weights'. */

enum { BAND = 32 / LANES }; /* tiles that are added up before each sum across the lanes */
enum { GROUP = 18 };        /* the most children whose poses are at hand together */

typedef struct {
    Tiles t;
    ptrdiff_t tasks, terms;
} Gradients;

/* A worker's scratch, for a group of children on a band of tiles. */
typedef struct {
    ptrdiff_t tile, count; /* the band */
    ptrdiff_t size, children[GROUP];
    vec *poses, *d_poses; /* (GROUP, BAND, in_dim) */
    /* Of one parent. Read in place, the terms would fall into the same few sets of the cache. */
    vec *weights; /* (GROUP, BAND, terms) */
    vec *lines;   /* (BAND, out_dim, terms, 2), in which each piece is (terms, entries, 2) */
    vec *d_votes; /* (BAND, out_dim), of one child too */
} Group;

typedef float quad __attribute__((vector_size(16), may_alias, aligned(4)));

INLINE void read_lines_piece(Piece piece, const Gradients *g, ptrdiff_t tile, ptrdiff_t j,
                             vec *to) {
    const Problem *p = g->t.p;
    to += start_of(piece) * g->terms * 2;
    FOR(index, g->terms) {
        const vec *line = lines_of(p, p->term[index], tile, j) + start_of(piece);
        EACH(n, piece) *to++ = line[n], *to++ = line[p->out_dim + n];
    }
}

FUNCTION void read_terms(const Gradients *g, const Group *group, ptrdiff_t j) {
    const Problem *p = g->t.p;
    FOR(n, group->count) {
        vec *lines = group->lines + n * p->out_dim * g->terms * 2;
        OVER_PIECES(p, as_is, read_lines_piece, g, group->tile + n, j, lines)
        FOR(index, g->terms) {
            const vec *from = weights_of(p, p->term[index], group->tile + n, 0) + j;
            vec *to = group->weights + n * g->terms + index;
            FOR(i, group->size) {
                const vec *weight = from + group->children[i] * p->parents;
                to[i * BAND * g->terms] = *weight;
                __builtin_prefetch(weight + 1, 0, 2);
            }
        }
    }
}

INLINE void find_d_vote_piece(Piece piece, const Gradients *g, const Group *group, ptrdiff_t i,
                              ptrdiff_t pair) {
    const Problem *p = g->t.p;
    const ptrdiff_t terms = g->terms;
    FOR(band, group->count) {
        vec vote[PIECE], sum[PIECE];
        EACH(n, piece) vote[n] = sum[n] = ZERO;
        add_vote(piece, p, group->poses + (i * BAND + band) * p->in_dim, pair, vote);
        const ptrdiff_t at = band * p->out_dim + start_of(piece);
        const vec *weights = group->weights + (i * BAND + band) * terms;
        const vec *line = group->lines + at * terms * 2;
        FOR(index, terms) {
            EACH(n, piece) sum[n] += weights[index] * (line[2 * n] + line[2 * n + 1] * vote[n]);
            line += 2 * piece.rows * piece.columns;
        }
        EACH(n, piece) group->d_votes[at + n] = sum[n];
    }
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

/* Everything for the group's child i and the parent j. */
INLINE void differentiate_pair(const Gradients *g, const Group *group, ptrdiff_t i, ptrdiff_t j) {
    const Problem *p = g->t.p;
    const ptrdiff_t in = p->in_dim, out = p->out_dim, side = p->side;
    const ptrdiff_t pair = group->children[i] * p->parents + j, count = group->count;
    const float *weight = p->weight + pair * transform_size(p);
    float *d_weight = p->d_weight + pair * transform_size(p);
    vec *poses = group->poses + i * BAND * in, *d_poses = group->d_poses + i * BAND * in;
    vec *d_votes = group->d_votes;
    const bool is_first = group->tile == 0;
    for (ptrdiff_t at = transform_size(p); at < 2 * transform_size(p); at += 16)
        __builtin_prefetch(weight + at, 0, 2), __builtin_prefetch(d_weight + at, 1, 2);
    OVER_PIECES(p, as_is, find_d_vote_piece, g, group, i, pair)
    FOR(n, count)
        OVER_PIECES(p, turned, add_d_pose_piece, d_votes + n * out, weight, d_poses + n * in)
    if (side == 4) add_outer_products(poses, 4, d_votes, 4, count * 4, d_weight, is_first);
    else if (side > 1)
        add_outer_products(poses, side, d_votes, side, count * side, d_weight, is_first);
    else add_outer_products(d_votes, out, poses, in, count, d_weight, is_first);
    if (!p->shift) return;
    FOR(n, count - 1) FOR(d, out) d_votes[d] += d_votes[(n + 1) * out + d];
    add_lane_sums(d_votes, out, p->d_shift + pair * out, is_first);
}

FUNCTION void differentiate_group(const Gradients *g, const Group *group) {
    const Problem *p = g->t.p;
    FOR(i, group->size) FOR(n, group->count) {
        vec *pose = group->poses + (i * BAND + n) * p->in_dim;
        read_pose(&g->t, group->tile + n, group->children[i], pose);
    }
    clear(group->d_poses, group->size * BAND * p->in_dim);
    FOR(j, p->parents) {
        read_terms(g, group, j);
        FOR(i, group->size) differentiate_pair(g, group, i, j);
    }
    FOR(i, group->size) FOR(n, group->count) {
        const vec *d_pose = group->d_poses + (i * BAND + n) * p->in_dim;
        add_to_d_pose(&g->t, group->tile + n, group->children[i], d_pose);
    }
}

FUNCTION void differentiate_types(void *work, ptrdiff_t task, ptrdiff_t worker) {
    const Gradients *g = work;
    const Problem *p = g->t.p;
    const ptrdiff_t type = p->types * task / g->tasks;
    const ptrdiff_t types = p->types * (task + 1) / g->tasks - type;
    const ptrdiff_t of_type = p->cells * p->in_dim;
    FOR(sample, p->batch)
        memset(p->d_poses + (sample * p->types + type) * of_type, 0, (size_t)(types * of_type) * 4);
    Group group;
    vec *unused = g->t.scratch + worker * g->t.scratch_size;
    clear(unused, g->t.scratch_size);
    group.d_votes = carve(&unused, BAND * p->out_dim);
    group.lines = carve(&unused, BAND * p->out_dim * g->terms * 2);
    group.weights = carve(&unused, GROUP * BAND * g->terms);
    group.d_poses = carve(&unused, GROUP * BAND * p->in_dim);
    group.poses = unused;
    const ptrdiff_t own = types * p->taps, groups = parts(own, GROUP);
    FOR(index, groups) {
        const ptrdiff_t first = own * index / groups;
        group.size = own * (index + 1) / groups - first;
        FOR(i, group.size)
            group.children[i] = (first + i) / types * p->types + type + (first + i) % types;
        for (group.tile = 0; group.tile < g->t.tiles; group.tile += BAND) {
            group.count = least(BAND, g->t.tiles - group.tile);
            differentiate_group(g, &group);
        }
    }
}

static bool gradients(const Problem *p) {
    Gradients g = {0};
    while (g.terms < MAX_TERMS && p->term[g.terms]) g.terms++;
    const ptrdiff_t per_tile = p->out_dim * (1 + 2 * g.terms) + GROUP * (g.terms + 2 * p->in_dim);
    const bool has_memory = open_tiles(&g.t, p, BAND * per_tile + LANES);
    /* Each group reads all the terms' lines, so a task has a whole one if the threads allow. */
    const ptrdiff_t groups = p->children / GROUP, most = TASKS_PER_THREAD * p->threads;
    g.tasks = groups < most ? groups / p->threads * p->threads : most;
    if (g.tasks < p->threads) g.tasks = p->threads;
    if (g.tasks > p->types) g.tasks = p->types;
    if (has_memory) run_tasks(p, differentiate_types, &g, g.tasks);
    close_tiles(&g.t);
    return has_memory;
}
