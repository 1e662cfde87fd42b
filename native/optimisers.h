/* A gradient's norm, Adam, RMSprop, and a target network's step. `factor` scales the gradient, to clip it. */

KERNEL double gradient_norm(const float *values, size_t size) { return sqrt(dot(values, values, size)); }

KERNEL double whole_power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

INLINE Vector running_mean(float *mean, size_t left, Vector value, double decay) {
    Vector next = fused(broadcast((float)decay), load(mean, left), broadcast((float)(1 - decay)) * value);
    /* The mean of a dead unit's gradients would sink into the subnormal numbers, which are slow. */
    next = choose((next < broadcast(1e-30f)) & (next > broadcast(-1e-30f)), broadcast(0), next);
    store(mean, left, next);
    return next;
}

KERNEL void adam_step(float *weights, const float *gradient, float *mean, float *square, size_t size, float factor,
                      double rate, double beta1, double beta2, float epsilon, uint64_t step) {
    Vector length = broadcast((float)(-rate / (1 - whole_power(beta1, step))));
    Vector correction = broadcast((float)(1 / sqrt(1 - whole_power(beta2, step))));
    for (size_t at = 0; at < size; at += LANES) {
        const size_t left = size - at;
        Vector g = load(gradient + at, left) * broadcast(factor), old = load(weights + at, left);
        Vector root = square_root(running_mean(square + at, left, g * g, beta2));
        Vector spread = fused(root, correction, broadcast(epsilon));
        store(weights + at, left, fused(length, running_mean(mean + at, left, g, beta1) / spread, old));
    }
}

KERNEL void rmsprop_step(float *weights, const float *gradient, float *square, size_t size, float factor, double rate,
                         double alpha, float epsilon) {
    for (size_t at = 0; at < size; at += LANES) {
        const size_t left = size - at;
        Vector g = load(gradient + at, left) * broadcast(factor);
        Vector spread = square_root(running_mean(square + at, left, g * g, alpha)) + broadcast(epsilon);
        store(weights + at, left, fused(broadcast((float)-rate), g / spread, load(weights + at, left)));
    }
}

KERNEL void polyak_step(float *targets, const float *weights, size_t size, float share) {
    for (size_t at = 0; at < size; at += LANES) {
        Vector old = load(targets + at, size - at);
        store(targets + at, size - at, fused(broadcast(share), load(weights + at, size - at) - old, old));
    }
}
