/* One call of a Gaussian kernel. operators.py says what they compute; votes.py has the sizes. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_TERMS = 12 };

typedef void (*ParallelRegion)(void (*)(void *), void *, unsigned threads, unsigned flags);

typedef struct {
    ParallelRegion parallel; /* GOMP_parallel of the OpenMP runtime that torch loaded, or NULL */
    ptrdiff_t threads;
    ptrdiff_t batch, positions, taps, types, cells, parents, in_dim, out_dim;
    ptrdiff_t side; /* of a matrix pose, or 1 for a vector */
    ptrdiff_t rows, children;
    float prior;
    int leak, across;

    /* Contiguous arrays. One that the call lacks is NULL. */
    const int64_t *windows;
    float *poses, *weight, *shift, *d_poses, *d_weight, *d_shift;
    float *activation, *centre, *precision, *target, *bias, *logits, *worth;
    float *d_activation, *d_centre, *d_precision, *d_target, *d_bias, *d_logits, *d_worth;
    float *mass, *mean, *variance, *total_worth, *d_mass, *d_mean, *d_variance, *d_total_worth;
    float *couplings, *terms, *term[MAX_TERMS];
} Problem;

static inline bool reads_votes(const Problem *p) { return p->precision || p->target; }
static inline bool is_uniform(const Problem *p) {
    return !reads_votes(p) && !p->bias && !p->logits;
}

/* As in sizes.py. */
static inline ptrdiff_t padded_rows(const Problem *p) { return (p->rows + 15) / 16 * 16; }
static inline ptrdiff_t couplings_per_child(const Problem *p) {
    return is_uniform(p) ? 1 : 1 + p->parents;
}
static inline ptrdiff_t term_size(const Problem *p) {
    return padded_rows(p) * p->parents * (p->children + 2 * p->out_dim);
}

/* Each returns false when out of memory. */
typedef struct {
    bool (*forward)(const Problem *), (*backward)(const Problem *), (*gradients)(const Problem *);
} Kernels;

#pragma GCC visibility push(hidden)
extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

/* Call task(work, n, worker) for each n below `count`. No two threads have the same `worker`, which
 * is below `threads`. A task writes only its own output, so its thread makes no difference. */
void run_tasks(const Problem *p, void (*task)(void *, ptrdiff_t, ptrdiff_t), void *work,
               ptrdiff_t count);
#pragma GCC visibility pop
