/* The backward of a pass, in the stages that passes.h describes.
 *
 * With M = mass + prior and e = vote - mean, the gradients of the moments come to
 *
 *     g2 = d_variance / M      g1 = (d_mean - 2 prior mean g2) / M
 *     dr = d_mass + d_total_worth worth + <g1, e> + <g2, e^2 - variance>
 *     d_vote = r (g1 + 2 g2 e) + d_logit (target - precision (vote - centre))
 *     d_logit = r dr - coupling pull
 *
 * where a child's pull is the sum of r dr over all that compete for it. The two parts of d_vote are
 * the pass's terms. Each is its weights (tiles, children, parents), then its intercepts and slopes
 * (tiles, parents, 2, out_dim). */

INLINE vec *weights_of(const Problem *p, float *term, ptrdiff_t tile, ptrdiff_t child) {
    return (vec *)term + (tile * p->children + child) * p->parents;
}
INLINE vec *lines_of(const Problem *p, float *term, ptrdiff_t tile, ptrdiff_t parent) {
    float *lines = term + padded_rows(p) * p->children * p->parents;
    return (vec *)lines + (tile * p->parents + parent) * 2 * p->out_dim;
}

/* Make a term's lines the derivative of the task's quadratic. */
FUNCTION void write_lines(const Problem *p, const Task *task, float *term) {
    const Quadratic q = task->q;
    FOR(j, p->parents) {
        vec *line = lines_of(p, term, task->tile, j);
        for (ptrdiff_t d = 0, at = j * p->out_dim; d < p->out_dim; d++, at++) {
            line[d] = q.slope[at] + 2 * q.curve[at] * q.offset[at];
            line[p->out_dim + d] = 2 * q.curve[at];
        }
    }
}

/* Make the task's quadratic give dr, but for the worth. Its sums serve as scratch. */
FUNCTION void read_upstream(const Problem *p, const Task *task) {
    const Quadratic q = task->q;
    vec *mass = task->sums.mass, *variance = task->sums.second;
    read_tile(p, task->tile, p->mass, p->parents, p->parents, mass);
    read_tile(p, task->tile, p->d_mass, p->parents, p->parents, q.constant);
    read_tile(p, task->tile, p->d_total_worth, p->parents, p->parents, task->sums.worth);
    read_wide(p, task->tile, p->variance, 1.0f, variance);
    read_wide(p, task->tile, p->mean, -1.0f, q.offset);
    read_wide(p, task->tile, p->d_mean, 1.0f, q.slope);
    read_wide(p, task->tile, p->d_variance, 1.0f, q.curve);
    FOR(j, p->parents) {
        const vec inverse = 1.0f / (mass[j] + p->prior);
        vec spread = ZERO;
        for (ptrdiff_t at = j * p->out_dim; at < (j + 1) * p->out_dim; at++) {
            q.curve[at] *= inverse;
            q.slope[at] = (q.slope[at] + 2 * p->prior * q.offset[at] * q.curve[at]) * inverse;
            spread += q.curve[at] * variance[at];
        }
        q.constant[j] -= spread;
    }
}

/* Stage 1. Writes the first term, and leaves r dr in `d_logits` and this window's pull. */
FUNCTION void differentiate_weights(void *work, ptrdiff_t index, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    const Task task = open_task(w, index / w->chunks, index % w->chunks, worker);
    const ptrdiff_t tile = task.tile, parents = p->parents;
    read_upstream(p, &task);
    if (task.chunk == 0) {
        write_lines(p, &task, p->terms);
        FOR(j, parents) w->d_total_worth[tile * parents + j] = task.sums.worth[j];
    }
    OVER_BLOCKS(task, first, count) {
        vec *weights = weights_of(p, p->terms, tile, first), d_activations[BLOCK];
        find_weights(p, &task, first, count, weights);
        if (is_uniform(p) && !p->activation) continue;
        FOR(i, count) FOR(j, parents) task.values[i * parents + j] = task.q.constant[j];
        if (p->worth) FOR(i, count) FOR(j, parents)
            task.values[i * parents + j] +=
                task.sums.worth[j] * p->worth[(first + i) * parents + j];
        add_quadratics(w, &task, first, count);
        FOR(i, count) {
            const ptrdiff_t at = tile * p->children + first + i;
            const vec *couplings = couplings_of(p, 0, at), *dr = task.values + i * parents;
            vec total = ZERO;
            if (is_uniform(p)) FOR(j, parents) total += dr[j];
            else FOR(j, parents) {
                total += couplings[1 + j] * dr[j];
                w->d_logits[at * parents + j] = weights[i * parents + j] * dr[j];
            }
            d_activations[i] = couplings[0] * total;
            w->per_child[0][at] = task.activations[i] * d_activations[i];
        }
        if (p->activation)
            write_tile(p, tile, p->d_activation + first, p->children, count, d_activations);
    }
}

/* Stage 2. */
FUNCTION void add_up_pulls(void *work, ptrdiff_t type, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    vec *pulls = w->per_child[0];
    float *whole = fill_type(p, w->per_pose[0], type, 0.0f);
    OVER_VIEWS(w, type, tile, at, origin)
        FOR(n, live_rows(p, tile)) whole[origin[n]] += pulls[at][n];
    OVER_VIEWS(w, type, tile, at, origin)
        FOR(n, live_rows(p, tile)) pulls[at][n] = whole[origin[n]];
}

/* Stage 4: the gradients of the logits' quadratic, and the second term's lines. */
FUNCTION void write_parent_gradients(const Problem *p, const Task *task) {
    const Sums s = task->sums;
    const Quadratic q = task->q;
    const ptrdiff_t wide = wide_size(p);
    read_quadratic(p, task);
    if (reads_votes(p)) write_lines(p, task, p->terms + term_size(p));
    write_tile(p, task->tile, p->d_bias, p->parents, p->parents, s.mass);
    write_tile(p, task->tile, p->d_target, wide, wide, s.first);
    FOR(j, p->parents) for (ptrdiff_t at = j * p->out_dim; at < (j + 1) * p->out_dim; at++) {
        s.first[at] = -2 * q.curve[at] * s.first[at] - q.slope[at] * s.mass[j];
        s.second[at] *= -0.5f;
    }
    write_tile(p, task->tile, p->d_centre, wide, wide, s.first);
    write_tile(p, task->tile, p->d_precision, wide, wide, s.second);
}

/* Stage 3, and with one chunk stage 4. */
FUNCTION void differentiate_logits(void *work, ptrdiff_t index, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    Task task = open_task(w, index / w->chunks, index % w->chunks, worker);
    const ptrdiff_t parents = p->parents;
    read_wide(p, task.tile, p->centre, -1.0f, task.q.offset);
    clear(task.sums.mass, sums_size(p));
    OVER_BLOCKS(task, first, count) {
        const ptrdiff_t at = task.tile * p->children + first;
        task.values = w->d_logits + at * parents;
        FOR(i, count) {
            const vec *couplings = couplings_of(p, 0, at + i);
            const vec pull = couplings[0] * w->per_child[0][at + i];
            FOR(j, parents) task.values[i * parents + j] -= couplings[1 + j] * pull;
        }
        add_masses(p, &task, count);
        if (reads_votes(p)) add_moments(w, &task, first, count);
        if (p->logits)
            write_tile(p, task.tile, p->d_logits + first * parents, p->children * parents,
                       count * parents, task.values);
    }
    if (w->chunks == 1) write_parent_gradients(p, &task);
}

FUNCTION void finish_parent_gradients(void *work, ptrdiff_t tile, ptrdiff_t worker) {
    const Work *w = work;
    const Task task = join_chunks(w, tile, worker);
    write_parent_gradients(w->t.p, &task);
}

FUNCTION void differentiate_worth(void *work, ptrdiff_t block, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    const ptrdiff_t first = block * BLOCK, count = least(BLOCK, p->children - first);
    vec *sums = open_task(w, 0, 0, worker).values;
    clear(sums, count * p->parents);
    FOR(tile, w->t.tiles) FOR(i, count) {
        const vec *weights = weights_of(p, p->terms, tile, first + i);
        FOR(j, p->parents)
            sums[i * p->parents + j] += weights[j] * w->d_total_worth[tile * p->parents + j];
    }
    add_lane_sums(sums, count * p->parents, p->d_worth + first * p->parents, true);
}

static bool backward(const Problem *p) {
    Work w = {0};
    bool has_memory = open_work(&w, p);
    const bool needs_room = !is_uniform(p) && !reads_votes(p);
    vec *room = allocate(needs_room ? w.t.tiles * p->children * p->parents : 0);
    w.d_logits = reads_votes(p) ? (vec *)(p->terms + term_size(p)) : room;
    w.d_total_worth = allocate(w.t.tiles * p->parents);
    if ((has_memory = has_memory && room && w.d_total_worth)) {
        run_tasks(p, differentiate_weights, &w, w.t.tiles * w.chunks);
        if (p->worth) run_tasks(p, differentiate_worth, &w, (p->children + BLOCK - 1) / BLOCK);
        if (!is_uniform(p)) {
            if (p->across) run_tasks(p, add_up_pulls, &w, p->types);
            run_tasks(p, differentiate_logits, &w, w.t.tiles * w.chunks);
            if (w.chunks > 1) run_tasks(p, finish_parent_gradients, &w, w.t.tiles);
        } else if (p->centre) {
            memset(p->d_centre, 0, (size_t)(p->rows * p->parents * p->out_dim) * sizeof(float));
        }
    }
    close_work(&w), free(room), free(w.d_total_worth);
    return has_memory;
}
