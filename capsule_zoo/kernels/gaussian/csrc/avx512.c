#include "problem.h"

#if defined(__x86_64__)
#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define LANES 16
#define PIECE 8
#include "kernels.h"
#endif
