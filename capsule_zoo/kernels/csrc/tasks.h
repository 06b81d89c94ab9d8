/* What module.c calls: the kernels on torch's threads (tasks.c), and a whole routing (routing.c). */
#include <stdint.h>
#include <stdlib.h>

#include "sweep.h"

#pragma GCC visibility push(hidden)

typedef void (*ParallelRegion)(void (*)(void *), void *, unsigned threads, unsigned flags);

typedef struct {
    const Kernels *kernels;
    ParallelRegion parallel; /* GOMP_parallel of the OpenMP runtime that torch loaded */
    ptrdiff_t threads;       /* 1 if there is none */
} Team;

/* Call task(job, number) for each number below `count`. As in sweep.h, false is for no memory. */
typedef bool (*Task)(const void *job, ptrdiff_t number);
bool run_tasks(const Team *, Task task, const void *job, ptrdiff_t count);

/* The kernels on a whole problem. */
bool run_sum_votes(const Team *, const Problem *, float *sums);
bool run_gradients(const Team *, const Problem *, float *d_poses, float *d_weight);
void run_squash(const Team *, const Squashing *);

/* A convolution's windows, as in votes.py. Each position of an image is a sample of the Problem,
 * whose poses are then (images, types, cells, in_dim). A dense layer has no `cell_under`. */
typedef struct {
    ptrdiff_t positions, taps, cells;
    const int64_t *cell_under; /* (positions, taps) */
} Windows;

/* All passes of a routing, as Sweep.iterate describes them. */
typedef struct {
    ptrdiff_t passes;
    float first_coupling; /* what equal logits give */
    Curve squash, guide;
    bool has_guide;
    Windows windows;
    ptrdiff_t max_floats; /* roughly the most that the workspace should hold */
    float *totals;        /* (passes, batch, parents, out_dim): what each pass squashes */

    const float *bias; /* (parents, out_dim), or NULL */
    float *parents, *lengths;

    /* The backward pass, which is wanted if `d_parents` is given. `d_lengths` and `d_bias` may be
     * NULL. */
    const float *d_parents, *d_lengths;
    float *d_poses, *d_weight, *d_bias;
} Routing;

/* The floats that `route` needs as its workspace, which starts on a cache line. */
ptrdiff_t workspace_size(const Team *, const Problem *, const Routing *);
bool route(const Team *, const Problem *, const Routing *, float *workspace);

#define FOR(index, count) for (ptrdiff_t index = 0; index < (count); index++)

static inline ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t parts(ptrdiff_t count, ptrdiff_t size) { return (count + size - 1) / size; }
static inline ptrdiff_t sums_size(const Problem *p) { return p->batch * p->parents * p->out_dim; }

static inline float *allocate_floats(ptrdiff_t count) {
    return malloc((size_t)(count + 1) * sizeof(float));
}

static inline void add(float *restrict to, const float *restrict from, ptrdiff_t count) {
    FOR(n, count) to[n] += from[n];
}

#pragma GCC visibility pop
