/* A whole routing, forward or backward.
 *
 * The batch goes through all passes a "slab" at a time, which bounds what one pass leaves for the
 * next. In a dense layer the threads share each kernel. A convolution has many samples and few
 * weights, so there each thread has a "portion" of the batch to itself, and unfolds only the windows
 * of its present slab. */
#include <string.h>

#include "tasks.h"

enum { SLAB_STEP = 32 }; /* a multiple of the samples that any kernel takes at once */
enum { CACHED_FLOATS = 1 << 22 }; /* about what the shared cache can hold from pass to pass */

typedef struct {
    const Problem *problem;
    const Routing *routing;
    Team team; /* of one portion */
    ptrdiff_t portions, slab;
    /* A portion's workspace: a slab's poses and their gradient, the coefficients of each pass but
     * the first, and its own dW and d_bias. These are the floats in one of each, and in all. */
    ptrdiff_t poses, coefficients, d_weight, d_bias, size;
    float *workspace;
} Plan;

static ptrdiff_t in_lines(ptrdiff_t floats) { return parts(floats, 16) * 16; }
static ptrdiff_t rows_of(const Problem *p) { return p->parents * p->out_dim; }
static ptrdiff_t weight_size(const Problem *p) { return p->children * rows_of(p) * p->in_dim; }

/* Windows overlap, so an image's gradient must have one owner. */
static ptrdiff_t portion_step(const Routing *r) { return r->d_parents ? r->windows.positions : 1; }

static Plan make_plan(const Team *team, const Problem *p, const Routing *r) {
    const bool backward = r->d_parents, unfolds = r->windows.cell_under;
    Plan plan = {p, r, *team, .portions = 1};
    const ptrdiff_t most = least(p->batch / (BLOCK / 2), p->batch / portion_step(r));
    if (unfolds && 2 * most > team->threads) {
        plan.portions = least(most, team->threads);
        plan.team.threads = 1;
    }

    const ptrdiff_t kept_passes = backward ? r->passes - 1 : 0;
    const ptrdiff_t per_child = (unfolds ? 2 * p->in_dim : 0) + kept_passes * 2 * p->parents;
    plan.slab = parts(p->batch, plan.portions);
    if (unfolds) plan.slab = least(plan.slab, BLOCK * plan.team.threads);
    if (per_child) {
        const ptrdiff_t per_sample = per_child * p->children;
        const ptrdiff_t steps = r->max_floats / plan.portions / (SLAB_STEP * per_sample);
        plan.slab = least(plan.slab, BLOCK * parts(CACHED_FLOATS, BLOCK * per_sample));
        plan.slab = least(plan.slab, SLAB_STEP * (steps ? steps : 1));
    }
    Problem slab = *p;
    slab.batch = plan.slab;
    if (unfolds) plan.poses = in_lines(plan.slab * p->children * p->in_dim);
    if (backward) plan.coefficients = in_lines(team->kernels->coefficients_size(&slab));
    if (backward && plan.portions > 1)
        plan.d_weight = in_lines(weight_size(p)), plan.d_bias = in_lines(rows_of(p));
    plan.size = (1 + backward) * plan.poses + kept_passes * plan.coefficients;
    plan.size += plan.d_weight + plan.d_bias;
    return plan;
}

ptrdiff_t workspace_size(const Team *team, const Problem *p, const Routing *r) {
    const Plan plan = make_plan(team, p, r);
    return plan.portions * plan.size;
}

/* ---- Windows. */

static inline __attribute__((always_inline)) void
move_poses(const Plan *plan, Range samples, float *images, float *unfolded, bool folds,
           ptrdiff_t K) {
    const Windows *w = &plan->routing->windows;
    const ptrdiff_t types = plan->problem->children / w->taps, plane = w->cells * K;
    for (ptrdiff_t b = samples.begin; b < samples.end; b++) {
        float *image = images + b / w->positions * types * plane;
        const int64_t *cells = w->cell_under + b % w->positions * w->taps;
        FOR(tap, w->taps) FOR(type, types) {
            float *pose = image + type * plane + cells[tap] * K;
            if (folds) add(pose, unfolded, K);
            else memcpy(unfolded, pose, (size_t)K * sizeof(float));
            unfolded += K;
        }
    }
}

/* Copy some samples' windows out of the images or, if it `folds`, add them to the images. */
static void move_windows(const Plan *plan, Range samples, float *images, float *unfolded,
                         bool folds) {
    switch (plan->problem->in_dim) {
    case 4: move_poses(plan, samples, images, unfolded, folds, 4); break;
    case 8: move_poses(plan, samples, images, unfolded, folds, 8); break;
    case 16: move_poses(plan, samples, images, unfolded, folds, 16); break;
    default: move_poses(plan, samples, images, unfolded, folds, plan->problem->in_dim);
    }
}

/* ---- One slab. */

typedef struct {
    const Team *team;
    const Routing *routing;
    Problem problem; /* of these samples alone */
    ptrdiff_t first; /* of the batch */
    ptrdiff_t all_sums, size; /* the floats in the sums of the batch, and of these samples */
    float *scratch;           /* room for 2 * passes + 1 of those */
} Slab;

static float *totals_of(const Slab *s, ptrdiff_t pass) {
    return s->routing->totals + pass * s->all_sums + s->first * rows_of(&s->problem);
}

static Squashing squashing_of(const Slab *s, ptrdiff_t pass) {
    const Routing *r = s->routing;
    const Curve curve = r->has_guide && pass + 1 < r->passes ? r->guide : r->squash;
    const Problem *p = &s->problem;
    return (Squashing){curve, p->batch * p->parents, p->out_dim, totals_of(s, pass)};
}

/* The scratch starts with the operands of `gradients`: V and g of passes 1, 2, ..., g of pass 0. */
static float *target_of(const Slab *s, ptrdiff_t pass) {
    return s->scratch + 2 * (pass - 1) * s->size;
}

static void make_target(const Slab *s, ptrdiff_t pass) {
    Squashing squashing = squashing_of(s, pass - 1);
    squashing.poses = target_of(s, pass);
    run_squash(s->team, &squashing);
    if (pass > 1 && !s->routing->has_guide) add(target_of(s, pass), target_of(s, pass - 1), s->size);
}

static bool slab_forward(const Slab *s) {
    const Routing *r = s->routing;
    Problem p = s->problem;
    const ptrdiff_t rows = rows_of(&p);
    FOR(pass, r->passes) {
        if (pass) {
            make_target(s, pass);
            p.operand = target_of(s, pass), p.operands = 1, p.votes_filled = true;
        }
        float *totals = totals_of(s, pass);
        if (!run_sum_votes(s->team, &p, totals)) return false;
        if (pass == 0) FOR(n, s->size) totals[n] *= r->first_coupling;
        if (r->bias) FOR(b, p.batch) add(totals + b * rows, r->bias, rows);
    }
    Squashing squashing = squashing_of(s, r->passes - 1);
    squashing.poses = r->parents + s->first * rows;
    squashing.lengths = r->lengths + s->first * p.parents;
    run_squash(s->team, &squashing);
    return true;
}

static bool slab_backward(const Slab *s, float *d_poses, float *d_weight, float *d_bias) {
    const Routing *r = s->routing;
    Problem p = s->problem;
    const ptrdiff_t rows = rows_of(&p), last = r->passes - 1, size = s->size;
    float *d_plain = target_of(s, r->passes);
    float *d_target = d_plain + size, *d_this_target = d_target + size;

    FOR(pass, last) make_target(s, pass + 1);
    for (ptrdiff_t pass = last; pass >= 0; pass--) {
        Squashing squashing = squashing_of(s, pass);
        float *d_totals = squashing.d_inputs = pass ? target_of(s, pass) + size : d_plain;
        squashing.d_poses = pass == last ? r->d_parents + s->first * rows : d_target;
        if (pass == last && r->d_lengths) squashing.d_lengths = r->d_lengths + s->first * p.parents;
        run_squash(s->team, &squashing);
        if (d_bias) FOR(b, p.batch) add(d_bias, d_totals + b * rows, rows);
        if (pass == 0) break;
        /* Without a guide, a pass's result is part of every later target. */
        const bool adds = pass < last && !r->has_guide;
        p.operand = target_of(s, pass), p.operands = 2;
        if (p.coefficients) p.coefficients = s->problem.coefficients + pass - 1;
        if (!run_sum_votes(s->team, &p, adds ? d_this_target : d_target)) return false;
        if (adds) add(d_target, d_this_target, size);
    }
    FOR(n, size) d_plain[n] *= r->first_coupling;
    p.operand = s->scratch, p.operands = 2 * last + 1, p.coefficients = s->problem.coefficients;
    return run_gradients(s->team, &p, d_poses, d_weight);
}

/* ---- One portion. */

static Range samples_of(const Plan *plan, ptrdiff_t portion) {
    const ptrdiff_t step = portion_step(plan->routing), steps = plan->problem->batch / step;
    return (Range){steps * portion / plan->portions * step,
                   steps * (portion + 1) / plan->portions * step};
}

/* Its own dW, then d_bias, end a portion's workspace. The first portion writes to the results. */
static float *d_weight_of(const Plan *plan, ptrdiff_t portion) {
    return plan->workspace + (portion + 1) * plan->size - plan->d_weight - plan->d_bias;
}

static bool route_portion(const void *shared, ptrdiff_t portion) {
    const Plan *plan = shared;
    const Problem *all = plan->problem;
    const Routing *r = plan->routing;
    const Windows *w = &r->windows;
    const Range mine = samples_of(plan, portion);
    const ptrdiff_t rows = rows_of(all), window = all->children * all->in_dim;
    float *unfolded = plan->workspace + portion * plan->size, *d_unfolded = unfolded + plan->poses;
    float *d_weight = portion ? d_weight_of(plan, portion) : r->d_weight;
    float *d_bias = portion && r->d_bias ? d_weight + plan->d_weight : r->d_bias;
    float *scratch = allocate_floats((2 * r->passes + 1) * plan->slab * rows);
    float **coefficients = malloc((size_t)r->passes * sizeof(float *));
    bool done = scratch && coefficients;

    if (done) FOR(pass, r->passes - 1)
        coefficients[pass] = d_unfolded + plan->poses + pass * plan->coefficients;
    if (d_bias) memset(d_bias, 0, (size_t)rows * sizeof(float));
    if (r->d_poses && w->cell_under) {
        const ptrdiff_t image = window / w->taps * w->cells;
        const ptrdiff_t images = (mine.end - mine.begin) / w->positions;
        float *first_image = r->d_poses + mine.begin / w->positions * image;
        memset(first_image, 0, (size_t)(images * image) * sizeof(float));
    }
    for (ptrdiff_t first = mine.begin; done && first < mine.end; first += plan->slab) {
        const Range samples = {first, least(first + plan->slab, mine.end)};
        const ptrdiff_t count = samples.end - first;
        Slab slab = {&plan->team, r, *all, first, sums_size(all), count * rows, scratch};
        slab.problem.batch = count;
        slab.problem.poses = w->cell_under ? unfolded : all->poses + first * window;
        if (w->cell_under) move_windows(plan, samples, (float *)all->poses, unfolded, false);
        if (!r->d_parents) {
            done = slab_forward(&slab);
            continue;
        }
        slab.problem.coefficients = plan->coefficients ? coefficients : NULL;
        slab.problem.adds_d_weight = first > mine.begin;
        float *d_poses = w->cell_under ? d_unfolded : r->d_poses + first * window;
        done = slab_backward(&slab, d_poses, d_weight, d_bias);
        if (w->cell_under) move_windows(plan, samples, r->d_poses, d_unfolded, true);
    }
    free(scratch), free(coefficients);
    return done;
}

bool route(const Team *team, const Problem *p, const Routing *r, float *workspace) {
    Plan plan = make_plan(team, p, r);
    plan.workspace = workspace;
    if (!run_tasks(team, route_portion, &plan, plan.portions)) return false;
    for (ptrdiff_t portion = 1; r->d_parents && portion < plan.portions; portion++) {
        add(r->d_weight, d_weight_of(&plan, portion), weight_size(p));
        if (r->d_bias) add(r->d_bias, d_weight_of(&plan, portion) + plan.d_weight, rows_of(p));
    }
    return true;
}
