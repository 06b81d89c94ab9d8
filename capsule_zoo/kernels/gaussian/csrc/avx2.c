#include "problem.h"

#if defined(__x86_64__)
#define KERNELS avx2_kernels
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define PIECE 4
#include "kernels.h"
#endif
