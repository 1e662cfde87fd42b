/* tanh, exp and log, to a few units in the last place. Those of libm differ from system to system. */

#define LOG_2_HIGH 0.693359375f /* it has so few bits that its multiples are exact */
#define LOG_2_LOW -2.12194440e-4f

/* A rational function, fitted to a relative error of 2e-8 from 0 to 9, beyond which tanh rounds to 1. */
INLINE Vector vector_tanh(Vector x) {
    static const float above[] = {1.341982368e-08f, 2.066126386e-05f, 3.498996156e-03f, 1.338398034e-01f, 1};
    static const float below[] = {7.804730102e-07f, 3.291038502e-04f, 2.589020668e-02f, 4.671730182e-01f, 1};
    const Vector limit = broadcast(9);
    x = choose(x > limit, limit, choose(x < -limit, -limit, x));
    Vector square = x * x, numerator = broadcast(above[0]), denominator = broadcast(below[0]);
    for (int power = 1; power < 5; power++) {
        numerator = fused(numerator, square, broadcast(above[power]));
        denominator = fused(denominator, square, broadcast(below[power]));
    }
    return x * numerator / denominator;
}

/* Results below the normal floats are 0, and those above exp(88) are infinite. */
KERNEL float scalar_exp(float x) {
    static const float series[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    if (!(x >= -87 && x <= 88)) return x < 0 ? 0 : x * INFINITY;
    const float rounder = 12582912; /* adding it leaves no bits for a fraction */
    float twos = fmaf(x, 1.44269504f, rounder) - rounder;
    float rest = fmaf(-twos, LOG_2_LOW, fmaf(-twos, LOG_2_HIGH, x)), sum = series[0], scale;
    for (int power = 1; power < 8; power++) sum = fmaf(sum, rest, series[power]);
    uint32_t bits = (uint32_t)((int)twos + 127) << 23;
    memcpy(&scale, &bits, sizeof scale);
    return sum * scale;
}

/* Of a positive, normal float, by the series of 2 atanh((m - 1) / (m + 1)). Infinity and NaN are passed on. */
KERNEL float scalar_log(float x) {
    static const float series[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
    if (!(x < INFINITY)) return x;
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    int twos = (int)(bits >> 23) - 127 + ((bits & 0x7FFFFF) > 0x3504F3); /* m then lies between 0.71 and 1.41 */
    bits -= (uint32_t)twos << 23;
    memcpy(&x, &bits, sizeof x);
    float ratio = (x - 1) / (x + 1), square = ratio * ratio, sum = series[0];
    for (int power = 1; power < 5; power++) sum = fmaf(sum, square, series[power]);
    return fmaf((float)twos, LOG_2_HIGH, fmaf((float)twos, LOG_2_LOW, sum * ratio));
}
