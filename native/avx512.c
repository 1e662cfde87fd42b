/* The kernels for x86 CPUs whose vectors have sixteen floats. */
#if defined(__x86_64__)
#define USE_AVX512
#define INSTRUCTIONS "avx512"
#include "all_kernels.h"

const Kernels *avx512_kernels(void) {
    int supported = vector_kernels() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    return supported ? &kernels : NULL;
}

#else
#include "kernels.h"

const Kernels *avx512_kernels(void) { return NULL; }
#endif
