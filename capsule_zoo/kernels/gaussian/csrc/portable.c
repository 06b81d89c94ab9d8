/* Whatever every processor of the architecture has: NEON on ARM, SSE2 on x86. */
#include "problem.h"

#define KERNELS portable_kernels
#define TARGET
#define LANES 4
#define PIECE 4
#include "kernels.h"
