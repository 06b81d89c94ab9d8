/* Cuts the kernels' work into tasks for torch's threads. Each task writes only its own output, so
 * no result depends on which thread takes it. */
#include <stdatomic.h>

#include "tasks.h"

/* Multiply-adds that are worth a task, and waking a thread for. */
static const double WORK_PER_TASK = 1 << 20;
enum { MAX_TASKS = 4 }; /* of one thread */
enum { CAPSULES_PER_TASK = 4096 };
/* A task transposes the operands anew, which takes this many children to repay. */
enum { CHILDREN_PER_TASK = 48 };

/* Each thread starts on a stretch of the tasks that is the same in every call, and so finds their
 * data in its own cache. It then helps with the others' stretches. */
typedef struct {
    Task task;
    const void *job;
    ptrdiff_t count, stretches;
    atomic_ptrdiff_t *taken; /* of each stretch */
    atomic_bool out_of_memory;
} Queue;

static ptrdiff_t number_of_this_thread(void) {
    static atomic_ptrdiff_t numbered;
    static _Thread_local ptrdiff_t number;
    return number ? number : (number = ++numbered);
}

static void take_tasks(void *shared) {
    Queue *q = shared;
    const ptrdiff_t own = number_of_this_thread();
    FOR(n, q->stretches) {
        const ptrdiff_t stretch = (own + n) % q->stretches;
        const ptrdiff_t begin = q->count * stretch / q->stretches;
        const ptrdiff_t end = q->count * (stretch + 1) / q->stretches;
        for (ptrdiff_t number; (number = begin + q->taken[stretch]++) < end;)
            if (!q->task(q->job, number)) q->out_of_memory = true;
    }
}

bool run_tasks(const Team *team, Task task, const void *job, ptrdiff_t count) {
    const ptrdiff_t stretches = least(count, team->threads);
    if (stretches < 2) {
        FOR(number, count) if (!task(job, number)) return false;
        return true;
    }
    atomic_ptrdiff_t taken[stretches];
    FOR(n, stretches) taken[n] = 0;
    Queue queue = {task, job, count, stretches, taken};
    /* Always the whole team: OpenMP would end the spare threads of a smaller one. */
    team->parallel(take_tasks, &queue, (unsigned)team->threads, 0);
    return !queue.out_of_memory;
}

/* Return how many pieces of `size` the work makes, from 1 to `most`. */
static ptrdiff_t share(double work, double size, ptrdiff_t most) {
    return work < size ? 1 : work < size * most ? (ptrdiff_t)(work / size) : most;
}

/* Several tasks to a thread, so that a slow core takes fewer. */
static ptrdiff_t wanted_tasks(const Team *team, const Problem *p) {
    const double work = (double)(p->batch + 4) * p->children * p->parents * p->out_dim * p->in_dim;
    const ptrdiff_t busy = share(work, WORK_PER_TASK, team->threads);
    if (busy == 1) return 1;
    const ptrdiff_t most = share((double)p->children / busy, CHILDREN_PER_TASK, MAX_TASKS);
    return busy * share(work / busy, WORK_PER_TASK, most);
}

typedef struct {
    const Kernels *kernels;
    const Problem *problem;
    ptrdiff_t chunks;         /* of children */
    float *sums, *extra_sums; /* the first chunk's result, and those of the others */
    float *d_poses, *d_weight;
} Job;

static Range children_of(const Job *job, ptrdiff_t chunk) {
    const ptrdiff_t children = job->problem->children, steps = parts(children, CHILD_STEP);
    return (Range){steps * chunk / job->chunks * CHILD_STEP,
                   least(steps * (chunk + 1) / job->chunks * CHILD_STEP, children)};
}

static bool sum_task(const void *shared, ptrdiff_t number) {
    const Job *job = shared;
    const Problem *p = job->problem;
    const ptrdiff_t chunk = number % job->chunks, block = number / job->chunks;
    const Range samples = {block * BLOCK, least((block + 1) * BLOCK, p->batch)};
    float *out = chunk ? job->extra_sums + (chunk - 1) * sums_size(p) : job->sums;
    return job->kernels->sum_votes(p, samples, children_of(job, chunk), out);
}

bool run_sum_votes(const Team *team, const Problem *p, float *sums) {
    /* Blocks of samples need no final sum, so children are split only if blocks are too few. */
    const ptrdiff_t wanted = wanted_tasks(team, p), blocks = parts(p->batch, BLOCK);
    const ptrdiff_t chunks = least(parts(wanted, blocks), parts(p->children, CHILD_STEP));
    const Job job = {team->kernels, p, chunks, sums, allocate_floats((chunks - 1) * sums_size(p))};
    const Team alone = {team->kernels, NULL, 1};
    const bool done =
        job.extra_sums && run_tasks(wanted > 1 ? team : &alone, sum_task, &job, blocks * chunks);
    if (done) FOR(n, chunks - 1) add(sums, job.extra_sums + n * sums_size(p), sums_size(p));
    free(job.extra_sums);
    return done;
}

static bool gradient_task(const void *shared, ptrdiff_t number) {
    const Job *job = shared;
    const Range children = children_of(job, number);
    return job->kernels->gradients(job->problem, children, job->d_poses, job->d_weight);
}

bool run_gradients(const Team *team, const Problem *p, float *d_poses, float *d_weight) {
    const ptrdiff_t chunks = least(wanted_tasks(team, p), parts(p->children, CHILD_STEP));
    const Job job = {team->kernels, p, chunks, .d_poses = d_poses, .d_weight = d_weight};
    return run_tasks(team, gradient_task, &job, chunks);
}

typedef struct {
    const Kernels *kernels;
    const Squashing *squashing;
} SquashJob;

static bool squash_task(const void *shared, ptrdiff_t number) {
    const SquashJob *job = shared;
    const ptrdiff_t first = number * CAPSULES_PER_TASK;
    const Range capsules = {first, least(first + CAPSULES_PER_TASK, job->squashing->count)};
    job->kernels->squash(job->squashing, capsules);
    return true;
}

void run_squash(const Team *team, const Squashing *squashing) {
    const SquashJob job = {team->kernels, squashing};
    run_tasks(team, squash_task, &job, parts(squashing->count, CAPSULES_PER_TASK));
}
