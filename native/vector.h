/* A vector of floats, for AVX-512, AVX2 or NEON, or with none of them. Every operation is exact in each lane. */
#include <math.h>
#include <string.h>

#if defined(USE_AVX512)
#include <immintrin.h>
#define KERNEL static __attribute__((target("avx512f,avx512dq,fma")))
#define LANES 16
#elif defined(USE_AVX2)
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

#if defined(__MINGW32__) && !defined(USE_AVX512) && !defined(USE_AVX2) && !defined(USE_NEON)
/* MinGW's fmaf rounds more than once. Here the product is exact, and a sum that is not gets an odd last bit, which
 * keeps the rounding to a float from seeing a tie where there is none. */
static float exact_fmaf(float a, float b, float c) {
    double product = (double)a * b, sum = product + c, part = sum - product;
    double error = (product - (sum - part)) + (c - part);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if ((error < 0 || error > 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
}
#define fmaf exact_fmaf
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t LaneMask __attribute__((vector_size(4 * LANES)));
typedef uint32_t LaneBits __attribute__((vector_size(4 * LANES)));

/* In a padded array, of which `left` floats remain. With AVX-512, the last PAD of them may be half a vector. */
#if defined(USE_AVX512)
INLINE __mmask16 lanes_in_use(size_t left) { return left < LANES ? 0xFF : 0xFFFF; }
INLINE Vector load(const float *from, size_t left) { return _mm512_maskz_loadu_ps(lanes_in_use(left), from); }
INLINE void store(float *to, size_t left, Vector values) { _mm512_mask_storeu_ps(to, lanes_in_use(left), values); }
#else
INLINE Vector load(const float *from, size_t left) {
    Vector values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float *to, size_t left, Vector values) { memcpy(to, &values, sizeof values); }
#endif

INLINE Vector broadcast(float value) { return value - (Vector){0}; /* adding 0 would lose the sign of -0 */ }

INLINE Vector choose(LaneMask where, Vector yes, Vector no) {
    return (Vector)((where & (LaneMask)yes) | (~where & (LaneMask)no));
}

/* a * b + c, rounded once. */
INLINE Vector fused(Vector a, Vector b, Vector c) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

INLINE Vector square_root(Vector x) {
#if defined(USE_AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(USE_AVX2)
    return _mm256_sqrt_ps(x);
#elif defined(USE_NEON)
    return vsqrtq_f32(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}
