/* Cuts the kernels' work into tasks for torch's threads, and strings them into a whole routing. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "sweep.h"

#define FOR(index, count) for (ptrdiff_t index = 0; index < (count); index++)

/* Chunks of children start on multiples of this, so that few vectors are left part empty. */
enum { CHILD_STEP = 8 };
/* Multiply-adds that are worth waking a thread for, and worth a further task of that thread. */
static const double WORK_PER_THREAD = 1 << 20, WORK_PER_TASK = 1 << 23;
enum { MAX_TASKS = 4 }; /* of one thread */
enum { CAPSULES_PER_TASK = 4096 };

static ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static ptrdiff_t parts(ptrdiff_t count, ptrdiff_t size) { return (count + size - 1) / size; }
static float *allocate(ptrdiff_t floats) { return malloc((size_t)(floats + 1) * sizeof(float)); }

static void add(float *restrict to, const float *restrict from, ptrdiff_t count) {
    FOR(n, count) to[n] += from[n];
}

/* ---- Tasks. Each writes only its own output, so no result depends on which thread takes it. */

typedef struct Job Job;
struct Job {
    const Team *team;
    bool (*run_task)(const Job *, ptrdiff_t task);
    ptrdiff_t tasks, chunks;
    const Problem *problem;
    const Squashing *squashing;
    float *sums, *extra_sums; /* the first chunk's result, and those of the others */
    float *d_poses, *d_weight;
    atomic_ptrdiff_t next_task;
    atomic_bool out_of_memory;
};

static void take_tasks(void *shared) {
    Job *job = shared;
    for (ptrdiff_t task; (task = atomic_fetch_add(&job->next_task, 1)) < job->tasks;)
        if (!job->run_task(job, task)) job->out_of_memory = true;
}

static bool run(Job *job, bool worth_sharing) {
    const Team *team = job->team;
    /* Always the whole team: OpenMP would end the spare threads of a smaller one. */
    if (worth_sharing && job->tasks > 1 && team->parallel && team->threads > 1)
        team->parallel(take_tasks, job, (unsigned)team->threads, 0);
    else take_tasks(job);
    return !job->out_of_memory;
}

/* Return how many pieces of `size` the work makes, from 1 to `most`. */
static ptrdiff_t share(double work, double size, ptrdiff_t most) {
    return work < size ? 1 : work < size * most ? (ptrdiff_t)(work / size) : most;
}

/* Several tasks to a thread, so that a slow core takes fewer. */
static ptrdiff_t wanted_tasks(const Team *team, const Problem *p) {
    const double work = (double)(p->batch + 4) * p->children * p->parents * p->out_dim * p->in_dim;
    const ptrdiff_t busy = share(work, WORK_PER_THREAD, team->parallel ? team->threads : 1);
    return busy == 1 ? 1 : busy * share(work / busy, WORK_PER_TASK, MAX_TASKS);
}

static Range children_of(const Job *job, ptrdiff_t chunk) {
    const ptrdiff_t children = job->problem->children, steps = parts(children, CHILD_STEP);
    return (Range){steps * chunk / job->chunks * CHILD_STEP,
                   least(steps * (chunk + 1) / job->chunks * CHILD_STEP, children)};
}

static bool sum_task(const Job *job, ptrdiff_t task) {
    const Problem *p = job->problem;
    const ptrdiff_t chunk = task % job->chunks, block = task / job->chunks;
    const Range samples = {block * BLOCK, least((block + 1) * BLOCK, p->batch)};
    float *out = chunk ? job->extra_sums + (chunk - 1) * sums_size(p) : job->sums;
    return job->team->kernels->sum_votes(p, samples, children_of(job, chunk), out);
}

bool run_sum_votes(const Team *team, const Problem *p, float *sums) {
    Job job = {team, sum_task, .problem = p, .sums = sums};
    /* Blocks of samples need no final sum, so children are split only if blocks are too few. */
    const ptrdiff_t wanted = wanted_tasks(team, p), blocks = parts(p->batch, BLOCK);
    job.chunks = least(parts(wanted, blocks), parts(p->children, CHILD_STEP));
    job.tasks = blocks * job.chunks;
    job.extra_sums = allocate((job.chunks - 1) * sums_size(p));
    const bool done = job.extra_sums && run(&job, wanted > 1);
    if (done) FOR(n, job.chunks - 1) add(sums, job.extra_sums + n * sums_size(p), sums_size(p));
    free(job.extra_sums);
    return done;
}

static bool gradient_task(const Job *job, ptrdiff_t task) {
    const Range children = children_of(job, task);
    return job->team->kernels->gradients(job->problem, children, job->d_poses, job->d_weight);
}

bool run_gradients(const Team *team, const Problem *p, float *d_poses, float *d_weight) {
    Job job = {team, gradient_task, .problem = p, .d_poses = d_poses, .d_weight = d_weight};
    job.tasks = job.chunks = least(wanted_tasks(team, p), parts(p->children, CHILD_STEP));
    return run(&job, true);
}

static bool squash_task(const Job *job, ptrdiff_t task) {
    const ptrdiff_t first = task * CAPSULES_PER_TASK;
    const Range capsules = {first, least(first + CAPSULES_PER_TASK, job->squashing->count)};
    job->team->kernels->squash(job->squashing, capsules);
    return true;
}

void run_squash(const Team *team, const Squashing *squashing) {
    Job job = {team, squash_task, parts(squashing->count, CAPSULES_PER_TASK), .squashing = squashing};
    run(&job, true);
}

/* ---- A whole routing. */

/* What becomes of the totals of a pass, for the samples from `first` on. */
static Squashing squashing_of(const Problem *all, const Routing *r, ptrdiff_t pass, Range samples) {
    const bool is_guided = r->has_guide && pass + 1 < r->passes;
    const ptrdiff_t start = (pass * all->batch + samples.begin) * all->parents * all->out_dim;
    return (Squashing){is_guided ? r->guide : r->squash, (samples.end - samples.begin) * all->parents,
                       all->out_dim, r->totals + start};
}

/* Write the target that follows a pass, given the one that it had, if any. */
static void next_target(const Team *team, const Routing *r, Squashing squashing,
                        const float *earlier, float *target) {
    squashing.poses = target;
    run_squash(team, &squashing);
    if (earlier && !r->has_guide) add(target, earlier, squashing.count * squashing.dim);
}

bool route(const Team *team, Problem p, const Routing *r, float *parents, float *lengths) {
    const ptrdiff_t size = sums_size(&p), rows = p.parents * p.out_dim;
    float *targets = allocate(2 * size); /* this pass's and the next one's, by turns */
    bool done = targets;
    for (ptrdiff_t pass = 0; done && pass < r->passes; pass++) {
        float *totals = r->totals + pass * size;
        if (!(done = run_sum_votes(team, &p, totals))) break;
        if (pass == 0) FOR(n, size) totals[n] *= r->first_coupling;
        if (r->bias) FOR(b, p.batch) add(totals + b * rows, r->bias, rows);
        Squashing squashing = squashing_of(&p, r, pass, (Range){0, p.batch});
        if (pass + 1 < r->passes) {
            float *target = targets + pass % 2 * size;
            next_target(team, r, squashing, p.operand, target);
            p.operand = target, p.operands = 1, p.votes_filled = true;
        } else {
            squashing.poses = parents, squashing.lengths = lengths;
            run_squash(team, &squashing);
        }
    }
    free(targets);
    return done;
}

/* Take some samples back through every pass. `scratch` has room for 2 * passes + 1 of their sums. */
static bool slab_backward(const Team *team, const Problem *all, const Routing *r,
                          const RoutingGradients *g, Range samples, float *const *coefficients,
                          float *scratch) {
    const ptrdiff_t rows = all->parents * all->out_dim, last = r->passes - 1;
    const ptrdiff_t first_pose = samples.begin * all->children * all->in_dim;
    Problem p = *all;
    p.batch = samples.end - samples.begin, p.poses += first_pose, p.adds_d_weight = samples.begin > 0;
    const ptrdiff_t size = sums_size(&p);
    /* The operands of `gradients` come first: V and g of passes 1, 2, ..., then g of pass 0. */
    float *d_target = scratch + (2 * last + 1) * size, *d_this_target = d_target + size;

    FOR(pass, last) {
        float *target = scratch + 2 * pass * size;
        next_target(team, r, squashing_of(all, r, pass, samples), pass ? target - 2 * size : NULL,
                    target);
    }
    for (ptrdiff_t pass = last; pass >= 0; pass--) {
        Squashing squashing = squashing_of(all, r, pass, samples);
        float *d_totals = squashing.d_inputs = scratch + (pass ? 2 * pass - 1 : 2 * last) * size;
        squashing.d_poses = pass == last ? g->d_parents + samples.begin * rows : d_target;
        if (pass == last && g->d_lengths)
            squashing.d_lengths = g->d_lengths + samples.begin * p.parents;
        run_squash(team, &squashing);
        if (g->d_bias) FOR(b, p.batch) add(g->d_bias, d_totals + b * rows, rows);
        if (pass == 0) {
            FOR(n, size) d_totals[n] *= r->first_coupling;
            break;
        }
        /* Without a guide, a pass's result is part of every later target. */
        const bool adds = pass < last && !r->has_guide;
        p.operand = d_totals - size, p.operands = 2;
        p.coefficients = coefficients ? coefficients + pass - 1 : NULL;
        if (!run_sum_votes(team, &p, adds ? d_this_target : d_target)) return false;
        if (adds) add(d_target, d_this_target, size);
    }
    p.operand = scratch, p.operands = 2 * last + 1, p.coefficients = coefficients;
    return run_gradients(team, &p, g->d_poses + first_pose, g->d_weight);
}

bool route_backward(const Team *team, Problem p, const Routing *r, const RoutingGradients *g) {
    Problem slab = p;
    slab.batch = least(g->slab, p.batch);
    const ptrdiff_t each = team->kernels->coefficients_size(&slab);
    float *scratch = allocate((2 * r->passes + 1) * sums_size(&slab));
    float **coefficients = malloc((size_t)r->passes * sizeof(float *));
    bool done = scratch && coefficients;
    if (done && g->coefficients) FOR(pass, r->passes - 1) coefficients[pass] = g->coefficients + pass * each;
    if (g->d_bias) memset(g->d_bias, 0, (size_t)(p.parents * p.out_dim) * sizeof(float));
    for (ptrdiff_t first = 0; done && first < p.batch; first += slab.batch) {
        const Range samples = {first, least(first + slab.batch, p.batch)};
        done = slab_backward(team, &p, r, g, samples, g->coefficients ? coefficients : NULL, scratch);
    }
    free(scratch), free(coefficients);
    return done;
}
