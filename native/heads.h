/* The log-probability and the entropy of one row's action, and their derivatives by the actor's outputs. */

#define HALF_LOG_TAU 0.918938533f
#define MASKED_LOGIT -1e9f

/* The arrays have an entry for each of the actor's outputs. */
typedef struct {
    float logp, entropy;
    float *logp_slope, *entropy_slope;
    float *logp_slope_of_std;    /* by a Gaussian's log standard deviation */
    float *log_std, *inverse_std; /* in the env's units; the same for all rows */
} Likelihood;

INLINE void gaussian_head(Likelihood *l, size_t at, float output, float action, const float *units, size_t outputs) {
    float factor = units[at], mean = fmaf(output, factor, units[outputs + at]);
    float z = (action - mean) * l->inverse_std[at];
    l->logp += fmaf(-0.5f * z, z, -l->log_std[at]) - HALF_LOG_TAU;
    l->entropy += l->log_std[at] + (0.5f + HALF_LOG_TAU);
    l->logp_slope[at] = z * l->inverse_std[at] * factor;
    l->logp_slope_of_std[at] = fmaf(z, z, -1);
    l->entropy_slope[at] = 0;
}

INLINE void bernoulli_head(Likelihood *l, size_t at, float logit, float action) {
    float odds = scalar_exp(-fabsf(logit)), log_total = scalar_log(1 + odds); /* of the less likely value */
    float rare = odds / (1 + odds), chance = logit > 0 ? 1 - rare : rare;
    l->logp -= log_total + ((action > 0) == (logit > 0) ? 0 : fabsf(logit));
    l->entropy += fmaf(fabsf(logit), rare, log_total);
    l->logp_slope[at] = (action > 0) - chance;
    l->entropy_slope[at] = -logit * rare * (1 - rare);
}

INLINE void categorical_head(Likelihood *l, size_t at, size_t count, const float *logits, float action,
                             const uint8_t *mask) {
    float *chances = l->logp_slope + at, *logs = l->entropy_slope + at; /* until the last loop overwrites them */
    float highest = -INFINITY, total = 0, entropy = 0;
    for (size_t i = 0; i < count; i++) {
        logs[i] = !mask || mask[at + i] ? logits[i] : MASKED_LOGIT;
        highest = logs[i] > highest ? logs[i] : highest;
    }
    for (size_t i = 0; i < count; i++) total += chances[i] = scalar_exp(logs[i] -= highest);
    float log_total = scalar_log(total), share = 1 / total;
    for (size_t i = 0; i < count; i++) {
        chances[i] *= share, logs[i] -= log_total;
        entropy = fmaf(-chances[i], logs[i], entropy);
    }
    for (size_t i = 0; i < count; i++) {
        int chosen = action == (float)i, allowed = !mask || mask[at + i];
        l->logp += chosen ? logs[i] : 0;
        logs[i] = allowed ? -chances[i] * (logs[i] + entropy) : 0;
        chances[i] = allowed ? chosen - chances[i] : 0;
    }
    l->entropy += entropy;
}

KERNEL void evaluate_action(Likelihood *l, const ActorCritic *model, const float *outputs, const float *action,
                            const uint8_t *mask) {
    size_t at = 0, width = model->actor.widths[model->actor.layers];
    l->logp = l->entropy = 0;
    for (size_t entry = 0; entry < model->entries; entry++) {
        int32_t head = model->heads[entry];
        if (head == GAUSSIAN) gaussian_head(l, at, outputs[at], action[entry], model->units, width);
        else if (head == BERNOULLI) bernoulli_head(l, at, outputs[at], action[entry]);
        else categorical_head(l, at, (size_t)head, outputs + at, action[entry], mask);
        at += head < 0 ? 1 : (size_t)head;
    }
}
