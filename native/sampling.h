/* Noise, actions and their log-probabilities. Lanes go across rows, and a row does not depend on those beside it. */

#define ALMOST_ONE 0.9999999f /* in float32 a squashed action can reach its bound */

/* Sets `lanes` to the number of rows from `first` on that one vector holds. */
#define FOR_EACH_VECTOR(first, lanes, rows) \
    for (size_t first = 0, lanes; (lanes = rows - first < LANES ? rows - first : LANES); first += lanes)

INLINE Vector load_column(const float *values, size_t width, size_t lanes) {
    Vector column = {0};
    for (size_t lane = 0; lane < lanes; lane++) column[lane] = values[lane * width];
    return column;
}

INLINE void store_column(float *values, size_t width, size_t lanes, Vector column) {
    for (size_t lane = 0; lane < lanes; lane++) values[lane * width] = column[lane];
}

/* Numbers strictly between 0 and 1, from these places in the SplitMix64 sequence. */
INLINE Vector uniforms(const uint64_t *places, int32_t offset) {
    LaneMask bits;
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t x = (places[lane] + (uint64_t)offset) * 0x9E3779B97F4A7C15u;
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
        x = (x ^ x >> 27) * 0x94D049BB133111EBu;
        bits[lane] = (int32_t)((x ^ x >> 31) >> 41);
    }
    return (__builtin_convertvector(bits, Vector) + 0.5f) * 0x1p-23f;
}

/* Gumbel, logistic or normal noise, in the columns of the parameters that it disturbs. */
KERNEL void draw_noise(const Distribution *d, const uint64_t *keys, const uint64_t *steps, size_t rows, float *noise) {
    memset(noise, 0, rows * d->width * sizeof(float));
    FOR_EACH_VECTOR(first, lanes, rows) {
        uint64_t places[LANES] = {0};
        for (size_t lane = 0; lane < lanes; lane++) places[lane] = keys[first + lane] + steps[first + lane] * d->width;
        for (const Entry *e = d->entry; e < d->entry + d->entries; e++) {
            for (int32_t column = e->column; column < e->column + (e->head < 0 ? 1 : e->head); column++) {
                Vector u = uniforms(places, column), x = vector_log(e->head == BERNOULLI ? u / (1 - u) : u);
                if (e->head == GAUSSIAN) x = square_root(-2 * x) * vector_cos(uniforms(places, e->std_column));
                else if (e->head != BERNOULLI) x = -vector_log(-x);
                store_column(noise + first * d->width + column, d->width, lanes, x);
            }
        }
    }
}

INLINE LaneMask squashed_rows(const Distribution *d, size_t first, size_t lanes) {
    LaneMask squashed = {0};
    for (size_t lane = 0; d->squash && lane < lanes; lane++) squashed[lane] = d->squash[first + lane] ? -1 : 0;
    return squashed;
}

/* Returns 0 if a Gaussian's sample is not finite. */
KERNEL int sample_actions(const Distribution *d, const float *params, const float *noise, size_t rows, float *actions) {
    LaneMask finite = ~(LaneMask){0};
    FOR_EACH_VECTOR(first, lanes, rows) {
#define COLUMN(values, column) load_column((values) + first * d->width + (column), d->width, lanes)
        for (size_t entry = 0; entry < d->entries; entry++) {
            const Entry e = d->entry[entry];
            Vector action = {0}, x = COLUMN(params, e.column), disturbance = COLUMN(noise, e.column);
            if (e.head == GAUSSIAN) {
                action = fused(vector_exp(COLUMN(params, e.std_column)), disturbance, x);
                finite &= (action > -3e38f) & (action < 3e38f);
                Vector middle = broadcast(d->ranges[2 * entry]), half = broadcast(d->ranges[2 * entry + 1]);
                if (d->squash)
                    action = choose(squashed_rows(d, first, lanes), fused(half, vector_tanh(action), middle), action);
            } else if (e.head == BERNOULLI) {
                action = choose(x + disturbance > 0, broadcast(1), action);
            }
            Vector highest = x + disturbance;
            for (int32_t choice = 1; choice < e.head; choice++) {
                x = COLUMN(params, e.column + choice) + COLUMN(noise, e.column + choice);
                action = choose(x > highest, broadcast((float)choice), action);
                highest = choose(x > highest, x, highest);
            }
            store_column(actions + first * d->entries + entry, d->entries, lanes, action);
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        if (!finite[lane]) return 0;
    return 1;
}

INLINE Vector gaussian_logp(Vector mean, Vector log_std, Vector action) {
    Vector z = (action - mean) * vector_exp(-log_std);
    return fused(-0.5f * z, z, -log_std) - HALF_LOG_TAU;
}

INLINE Vector squashed_logp(Vector mean, Vector log_std, Vector action, float middle, float half) {
    if (half == 0) return broadcast(0); /* its one value is certain */
    Vector unit = (action - middle) / half, limit = broadcast(ALMOST_ONE);
    unit = choose(unit > limit, limit, choose(unit < -limit, -limit, unit));
    Vector before_tanh = 0.5f * vector_log((1 + unit) / (1 - unit));
    return gaussian_logp(mean, log_std, before_tanh) - vector_log(half * (1 + unit) * (1 - unit));
}

KERNEL void logp_of_actions(const Distribution *d, const float *params, const float *actions, size_t rows,
                            float *logp) {
    FOR_EACH_VECTOR(first, lanes, rows) {
        Vector total = {0}, zero = {0};
        for (size_t entry = 0; entry < d->entries; entry++) {
            const Entry e = d->entry[entry];
            Vector x = COLUMN(params, e.column);
            Vector action = load_column(actions + first * d->entries + entry, d->entries, lanes);
            if (e.head == GAUSSIAN) {
                Vector log_std = COLUMN(params, e.std_column), term = gaussian_logp(x, log_std, action);
                const float *range = d->ranges + 2 * entry;
                Vector squashed = d->squash ? squashed_logp(x, log_std, action, range[0], range[1]) : term;
                total += choose(squashed_rows(d, first, lanes), squashed, term);
            } else if (e.head == BERNOULLI) {
                Vector against = choose(action > 0, -x, x);
                total -= choose(against > 0, against, zero) + vector_log(1 + vector_exp(choose(x > 0, -x, x)));
            } else {
                Vector highest = x, chosen = x, sum = {0};
                for (int32_t choice = 1; choice < e.head; choice++) {
                    x = COLUMN(params, e.column + choice);
                    highest = choose(x > highest, x, highest), chosen = choose(action == (float)choice, x, chosen);
                }
                for (int32_t choice = 0; choice < e.head; choice++)
                    sum += vector_exp(COLUMN(params, e.column + choice) - highest);
                total += (chosen - highest) - vector_log(sum);
            }
        }
        store_column(logp + first, 1, lanes, total);
#undef COLUMN
    }
}
