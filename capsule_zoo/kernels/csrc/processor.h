/* Which of a module's kernels this processor can run. The including file declares the type Kernels,
 * and portable_kernels, avx2_kernels and avx512_kernels. */
#include <string.h>

/* Return those of an instruction set, or NULL. */
static const Kernels *find_kernels(const char *name) {
#if defined(__x86_64__)
    if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq"))
        return &avx512_kernels;
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2_kernels;
#endif
    return strcmp(name, "portable") ? NULL : &portable_kernels;
}
