/* The kernels with the vector instructions of the CPU that they are compiled for. */
#if defined(__x86_64__)
#define USE_AVX2
#define INSTRUCTIONS "avx2"
#include "all_kernels.h"

const Kernels *vector_kernels(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernels : NULL;
}

#elif defined(__aarch64__)
#define USE_NEON
#define INSTRUCTIONS "neon"
#include "all_kernels.h"

const Kernels *vector_kernels(void) { return &kernels; }

#else
#include "kernels.h"

const Kernels *vector_kernels(void) { return NULL; }
#endif
