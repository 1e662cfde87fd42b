/* tanh, exp, log and cos, to a few units in the last place. Those of libm differ from system to system. */

#define LOG_2_HIGH 0.693359375f /* it has so few bits that its multiples are exact */
#define LOG_2_LOW -2.12194440e-4f

INLINE Vector polynomial(Vector x, const float *coefficients, int count) {
    Vector sum = broadcast(coefficients[0]);
    for (int power = 1; power < count; power++) sum = fused(sum, x, broadcast(coefficients[power]));
    return sum;
}

/* A rational function, fitted to a relative error of 2e-8 from 0 to 9, beyond which tanh rounds to 1. */
INLINE Vector vector_tanh(Vector x) {
    static const float above[] = {1.341982368e-08f, 2.066126386e-05f, 3.498996156e-03f, 1.338398034e-01f, 1};
    static const float below[] = {7.804730102e-07f, 3.291038502e-04f, 2.589020668e-02f, 4.671730182e-01f, 1};
    const Vector limit = broadcast(9);
    x = choose(x > limit, limit, choose(x < -limit, -limit, x));
    return x * polynomial(x * x, above, 5) / polynomial(x * x, below, 5);
}

/* Results below the normal floats are 0, and those above exp(88) are infinite. */
INLINE Vector vector_exp(Vector x) {
    static const float series[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    const Vector rounder = broadcast(12582912); /* adding it leaves no bits for a fraction */
    Vector rounded = fused(x, broadcast(1.44269504f), rounder), twos = rounded - rounder;
    Vector rest = fused(-twos, broadcast(LOG_2_LOW), fused(-twos, broadcast(LOG_2_HIGH), x));
    Vector result = polynomial(rest, series, 8) * (Vector)(((LaneBits)rounded + 127) << 23);
    return choose((x >= -87) & (x <= 88), result, choose(x < 0, broadcast(0), x * INFINITY));
}

/* Of a normal float or 0, by the series of 2 atanh((m - 1) / (m + 1)). Infinity and NaN are passed on. */
INLINE Vector vector_log(Vector x) {
    static const float series[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
    LaneBits bits = (LaneBits)x;
    LaneMask twos = (LaneMask)(bits >> 23) - 127 - ((bits & 0x7FFFFF) > 0x3504F3); /* m lies between 0.71 and 1.41 */
    Vector m = (Vector)(bits - ((LaneBits)twos << 23)), ratio = (m - 1) / (m + 1);
    Vector whole = __builtin_convertvector(twos, Vector), rest = polynomial(ratio * ratio, series, 5) * ratio;
    Vector result = fused(whole, broadcast(LOG_2_HIGH), fused(whole, broadcast(LOG_2_LOW), rest));
    return choose(x == 0, broadcast(-INFINITY), choose(x < INFINITY, result, x));
}

/* cos(2 pi turns), for turns from 0 to 1, as the sine of an angle of at most a quarter turn. */
INLINE Vector vector_cos(Vector turns) {
    static const float series[] = {1.605904384e-10f, -1.f / 39916800, 1.f / 362880, -1.f / 5040,
                                   1.f / 120,        -1.f / 6,        1};
    Vector angle = choose(turns < 0.5f, 0.25f - turns, turns - 0.75f) * 6.28318531f;
    return polynomial(angle * angle, series, 7) * angle;
}

KERNEL float scalar_tanh(float x) { return vector_tanh(broadcast(x))[0]; }
KERNEL float scalar_exp(float x) { return vector_exp(broadcast(x))[0]; }
KERNEL float scalar_log(float x) { return vector_log(broadcast(x))[0]; }

/* log(1 + exp(x)) */
KERNEL float softplus(float x) { return (x > 0 ? x : 0) + scalar_log(1 + scalar_exp(-fabsf(x))); }

INLINE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

KERNEL void exp_each(float *values, size_t size) {
    for (size_t at = 0; at < size; at++) values[at] = scalar_exp(values[at]);
}

KERNEL void log_each(float *values, size_t size) {
    for (size_t at = 0; at < size; at++) values[at] = scalar_log(values[at]);
}
