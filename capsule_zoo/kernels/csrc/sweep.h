/* What is asked of the kernels, which are compiled once for each instruction set. */
#ifndef CAPSULE_ZOO_SWEEP_H
#define CAPSULE_ZOO_SWEEP_H

#include <stdbool.h>
#include <stddef.h>

/* Whether the compiler knows AVX512-BF16. */
#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 10) && !defined(NO_BFLOAT16)
#define HAS_BFLOAT16 1
#else
#define HAS_BFLOAT16 0
#endif

#pragma GCC visibility push(hidden)

/* In the order of NORMALISERS in normalisers.py. */
typedef enum { SOFTMAX, LEAKY, SIGMOID, MAX_MIN } Normaliser;

/* Samples in a block: enough to repay reading a child's weights, few enough to stay in L2. */
enum { BLOCK = 128 };
/* A kernel's range of children starts on a multiple of this. */
enum { CHILD_STEP = 8 };

typedef struct {
    ptrdiff_t batch, children, parents, out_dim, in_dim;
    Normaliser normaliser;
    const float *poses;  /* u (batch, children, in_dim) */
    const float *weight; /* W (children, parents, out_dim, in_dim) */
    /* `operands` arrays of (batch, parents, out_dim), end to end. What they are is said below. */
    const float *operand;
    ptrdiff_t operands;
    /* (batch, children, parents, out_dim), given only if `keeps_votes` says so, and else NULL.
     * The first kernel to run fills it, and later ones read it in place of the weights. */
    float *votes;
    bool votes_filled;
    /* An array of couplings and logits' gradients for each pass, or NULL. Summing dV fills the
     * first, and `gradients` reads them all, so that it need not form the votes again. */
    float *const *coefficients;
    bool rounds_votes;  /* whether the votes may be formed from bfloat16 poses and weights */
    bool adds_d_weight; /* whether `gradients` finds earlier samples' dW in its output */
} Problem;

/* The length that a squash gives a capsule of length n. In the order of SHAPES in curves.py. */
typedef enum { RATIONAL, EXPONENTIAL, TANH, CONSTANT, LINEAR } Shape;
typedef struct {
    Shape shape;
    float knee;
} Curve;

/* Squash `count` capsules of `dim` numbers or, if `d_inputs` is given, find their gradient. */
typedef struct {
    Curve curve;
    ptrdiff_t count, dim;
    const float *inputs;
    float *poses, *lengths;           /* `lengths` may be NULL */
    const float *d_poses, *d_lengths; /* and so may `d_lengths` */
    float *d_inputs;
} Squashing;

typedef struct {
    ptrdiff_t begin, end;
} Range;

/* Whatever returns a bool here returns false if it ran out of memory. */
typedef struct {
    /* Whether the batch is so small that its votes are quicker to read than the weights. */
    bool (*keeps_votes)(const Problem *);
    /* The floats in one pass's coefficients, or 0 if these sizes have no use for them. */
    ptrdiff_t (*coefficients_size)(const Problem *);
    /* Sum coefficient * vote over `children` into the rows `samples` (at most BLOCK) of `out`.
     * Operands:  none: the coefficient is 1.
     *            V:    it is the coupling, and the sum is s.
     *            V, g: it is the logit's gradient, and the sum is dV. */
    bool (*sum_votes)(const Problem *, Range samples, Range children, float *out);
    /* Write du and dW of `children`, for all passes at once. The operands are V, g for each pass
     * that had a target, then, if their number is odd, the gradient of the plain sum of votes. */
    bool (*gradients)(const Problem *, Range children, float *d_poses, float *d_weight);
    void (*squash)(const Squashing *, Range capsules);
} Kernels;

extern const Kernels portable_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels;
#endif

#pragma GCC visibility pop
#endif
