/* A pass, in the stages that passes.h describes. */

/* Make the task's quadratic give the logits, but for its constant. */
FUNCTION void read_quadratic(const Problem *p, const Task *task) {
    read_wide(p, task->tile, p->centre, -1.0f, task->q.offset);
    read_wide(p, task->tile, p->target, 1.0f, task->q.slope);
    read_wide(p, task->tile, p->precision, -0.5f, task->q.curve);
}

/* Stage 1. Leaves each child's largest logit and its sum of exponentials in this window. */
FUNCTION void find_couplings(void *work, ptrdiff_t index, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    const Task task = open_task(w, index / w->chunks, index % w->chunks, worker);
    const ptrdiff_t tile = task.tile, parents = p->parents;
    read_tile(p, tile, p->bias, parents, parents, task.q.constant);
    if (reads_votes(p)) read_quadratic(p, &task);
    OVER_BLOCKS(task, first, count) {
        if (!is_uniform(p)) {
            const float *given = p->logits ? p->logits + first * parents : NULL;
            read_tile(p, tile, given, p->children * parents, count * parents, task.values);
        }
        if (reads_votes(p)) add_quadratics(w, &task, first, count);
        FOR(i, count) {
            vec *logits = task.values + i * parents, *couplings = couplings_of(p, tile, first + i);
            vec top = ZERO, total = splat((float)parents);
            if (!is_uniform(p)) {
                top = splat(-__FLT_MAX__), total = ZERO;
                FOR(j, parents) top = larger(logits[j] += task.q.constant[j], top);
                FOR(j, parents) total += couplings[1 + j] = exp_nonpositive(logits[j] - top);
            }
            if (p->across) {
                w->per_child[0][tile * p->children + first + i] = top;
                w->per_child[1][tile * p->children + first + i] = total;
            } else if (p->leak) {
                const vec best = larger(ZERO, top), scale = exp_nonpositive(top - best);
                couplings[0] = scale / (scale * total + exp_nonpositive(-best));
            } else {
                couplings[0] = 1.0f / total;
            }
        }
    }
}

/* Stage 2. Divides each child among the windows that see it. */
FUNCTION void share_among_windows(void *work, ptrdiff_t type, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    const vec *tops = w->per_child[0], *totals = w->per_child[1];
    float *best = fill_type(p, w->per_pose[0], type, p->leak ? 0.0f : -__FLT_MAX__);
    float *whole = fill_type(p, w->per_pose[1], type, 0.0f);
    OVER_VIEWS(w, type, tile, at, origin) FOR(n, live_rows(p, tile)) {
        const float top = tops[at][n], before = best[origin[n]];
        best[origin[n]] = top > before ? top : before;
    }
    OVER_VIEWS(w, type, tile, at, origin) {
        vec highest;
        UNROLL FOR(n, LANES) highest[n] = best[origin[n]];
        /* Only in a lane without a row can the exponent be positive. */
        const vec scale = exp_nonpositive(-larger(ZERO, highest - tops[at]));
        const vec part = scale * totals[at];
        FOR(n, live_rows(p, tile)) whole[origin[n]] += part[n];
        *couplings_of(p, 0, at) = scale;
    }
    OVER_VIEWS(w, type, tile, at, origin) {
        vec total, highest;
        UNROLL FOR(n, LANES) total[n] = whole[origin[n]];
        if (p->leak) {
            UNROLL FOR(n, LANES) highest[n] = best[origin[n]];
            total += exp_nonpositive(-highest);
        }
        *couplings_of(p, 0, at) /= total;
    }
}

INLINE void store_negated_vote(Piece piece, const Problem *p, const vec *pose, ptrdiff_t pair,
                               vec *to) {
    vec vote[PIECE];
    EACH(n, piece) vote[n] = ZERO;
    add_vote(piece, p, pose, pair, vote);
    EACH(n, piece) to[start_of(piece) + n] = -vote[n];
}

/* Moments are taken about a point among the votes, or the variance would be the small difference of
 * two large sums. That is the centre, or failing one the middle child's vote. */
FUNCTION void choose_offset(const Work *w, const Task *task) {
    const Problem *p = w->t.p;
    if (p->centre) {
        read_wide(p, task->tile, p->centre, -1.0f, task->q.offset);
        return;
    }
    const ptrdiff_t middle = p->children / 2;
    read_poses(w, task, middle, 1);
    FOR(j, p->parents) {
        vec *to = task->q.offset + j * p->out_dim;
        OVER_PIECES(p, as_is, store_negated_vote, p, task->poses, middle * p->parents + j, to)
    }
}

/* The weights r of a block, (count, parents). */
FUNCTION void find_weights(const Problem *p, const Task *task, ptrdiff_t first, ptrdiff_t count,
                           vec *weights) {
    read_activations(p, task->tile, first, count, task->activations);
    FOR(i, count) {
        const vec *couplings = couplings_of(p, task->tile, first + i);
        const vec share = couplings[0] * task->activations[i];
        if (is_uniform(p)) FOR(j, p->parents) weights[i * p->parents + j] = share;
        else FOR(j, p->parents) weights[i * p->parents + j] = share * couplings[1 + j];
    }
}

/* Stage 4, with the task's offset in place. */
FUNCTION void write_moments(const Problem *p, const Task *task) {
    const Sums s = task->sums;
    FOR(j, p->parents) {
        const vec mass = s.mass[j], inverse = 1.0f / (mass + p->prior);
        for (ptrdiff_t at = j * p->out_dim; at < (j + 1) * p->out_dim; at++) {
            const vec first = s.first[at], offset = task->q.offset[at];
            const vec step = (first + p->prior * offset) * inverse; /* from the point to the mean */
            const vec squares = s.second[at] + step * (step * mass - 2 * first);
            s.second[at] = larger(ZERO, squares * inverse);
            s.first[at] = (first - mass * offset) * inverse;
        }
    }
    write_tile(p, task->tile, p->mass, p->parents, p->parents, s.mass);
    write_tile(p, task->tile, p->total_worth, p->parents, p->parents, s.worth);
    write_tile(p, task->tile, p->mean, wide_size(p), wide_size(p), s.first);
    write_tile(p, task->tile, p->variance, wide_size(p), wide_size(p), s.second);
}

/* Stage 3, and with one chunk stage 4. */
FUNCTION void sum_votes(void *work, ptrdiff_t index, ptrdiff_t worker) {
    const Work *w = work;
    const Problem *p = w->t.p;
    const Task task = open_task(w, index / w->chunks, index % w->chunks, worker);
    choose_offset(w, &task);
    clear(task.sums.mass, sums_size(p));
    OVER_BLOCKS(task, first, count) {
        find_weights(p, &task, first, count, task.values);
        add_masses(p, &task, count);
        add_moments(w, &task, first, count);
        if (!p->worth) continue;
        const float *worth = p->worth + first * p->parents;
        FOR(j, p->parents) {
            vec total = ZERO;
            FOR(i, count) total += task.values[i * p->parents + j] * worth[i * p->parents + j];
            task.sums.worth[j] += total;
        }
    }
    if (w->chunks == 1) write_moments(p, &task);
}

FUNCTION void finish_moments(void *work, ptrdiff_t tile, ptrdiff_t worker) {
    const Work *w = work;
    const Task task = join_chunks(w, tile, worker);
    choose_offset(w, &task);
    write_moments(w->t.p, &task);
}

static bool forward(const Problem *p) {
    Work w = {0};
    const bool has_memory = open_work(&w, p);
    if (has_memory) {
        run_tasks(p, find_couplings, &w, w.t.tiles * w.chunks);
        if (p->across) run_tasks(p, share_among_windows, &w, p->types);
        run_tasks(p, sum_votes, &w, w.t.tiles * w.chunks);
        if (w.chunks > 1) run_tasks(p, finish_moments, &w, w.t.tiles);
    }
    /* The sizes leave room for more tiles than narrow vectors need. */
    const ptrdiff_t per_row = p->children * couplings_per_child(p), used = w.t.tiles * LANES;
    memset(p->couplings + used * per_row, 0, (size_t)((padded_rows(p) - used) * per_row) * 4);
    close_work(&w);
    return has_memory;
}
