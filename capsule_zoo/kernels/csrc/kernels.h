/* The kernels for one instruction set. The including file defines KERNELS (the name to export),
 * TARGET (a function attribute), LANES (floats in a vector), SPAN (vectors in a tile) and ROWS
 * (tiles to keep in registers). */
#include "vector.h"

#include "tile.h"

#include "bfloat16.h"
#include "normalise.h"

#include "narrow.h"
#include "squash.h"
#include "wide.h"
#include "wide_gradients.h"

static ptrdiff_t coefficients_size(const Problem *p) {
    return suits_narrow(p) ? 0 : kept_at(p, (p->children + GROUP - 1) / GROUP * GROUP, 0) * TILE;
}

static bool sum_votes(const Problem *p, Range samples, Range children, float *out) {
    return p->votes ? narrow_sum_votes(p, samples, children, out)
                    : wide_sum_votes(p, samples, children, out);
}

static bool gradients(const Problem *p, Range children, float *d_poses, float *d_weight) {
    return p->votes ? narrow_gradients(p, children, d_poses, d_weight)
                    : wide_gradients(p, children, d_poses, d_weight);
}

const Kernels KERNELS = {suits_narrow, coefficients_size, sum_votes, gradients, squash};
