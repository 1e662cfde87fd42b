/* A vector of floats, for AVX2, for NEON, or with neither. Every operation is exact in each lane. */
#include <math.h>
#include <string.h>

#if defined(USE_AVX2)
#include <immintrin.h>
#define KERNEL static __attribute__((target("avx2,fma")))
#define LANES 8
#elif defined(USE_NEON)
#include <arm_neon.h>
#define KERNEL static
#define LANES 4
#else
#define KERNEL static
#define LANES 4
#endif
#define INLINE KERNEL inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t LaneMask __attribute__((vector_size(4 * LANES)));
typedef uint32_t LaneBits __attribute__((vector_size(4 * LANES)));

INLINE Vector load(const float *from) {
    Vector values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float *to, Vector values) { memcpy(to, &values, sizeof values); }

INLINE Vector broadcast(float value) { return value - (Vector){0}; /* adding 0 would lose the sign of -0 */ }

INLINE Vector choose(LaneMask where, Vector yes, Vector no) {
    return (Vector)((where & (LaneMask)yes) | (~where & (LaneMask)no));
}

/* a * b + c, rounded once. */
INLINE Vector fused(Vector a, Vector b, Vector c) {
#if defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

INLINE Vector square_root(Vector x) {
#if defined(USE_AVX2)
    return _mm256_sqrt_ps(x);
#elif defined(USE_NEON)
    return vsqrtq_f32(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}
