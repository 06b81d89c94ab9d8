/* The kernels for one instruction set. The including file defines KERNELS (the name to export),
 * TARGET (a function attribute), LANES (floats in a vector) and PIECE (entries of a vote to keep in
 * registers).
 *
 * Each lane is a row, so a weight is one number for the whole vector and nothing is summed across
 * lanes before dW. A vote is formed again whenever it is needed, which costs about as much as
 * fetching it from the second-level cache would. */
#include "../../csrc/vector.h"

#include "tiles.h"

#include "products.h"

#include "passes.h"

#include "forward.h"

#include "backward.h"

#include "gradients.h"

const Kernels KERNELS = {forward, backward, gradients};
