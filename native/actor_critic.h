/* The loss of PPO, A2C and IMPALA on one minibatch, and its gradient. */

enum { POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION }; /* its metrics */

typedef struct {
    float mean, scale;
} Standardiser;

KERNEL Standardiser standardiser(const float *values, const int64_t *rows, size_t count) {
    double sum = 0, squares = 0;
    if (count < 2) return (Standardiser){0, 1};
    for (size_t i = 0; i < count; i++) sum += values[rows[i]];
    double mean = sum / (double)count;
    for (size_t i = 0; i < count; i++) squares += (values[rows[i]] - mean) * (values[rows[i]] - mean);
    return (Standardiser){(float)mean, (float)(1 / (sqrt(squares / (double)(count - 1)) + 1e-8))};
}

/* Adds one row's share to the metrics, and returns the derivative of its loss by its log-probability. */
INLINE float policy_loss(float logp, float old_logp, float advantage, float clip, double *sums) {
    if (clip == 0) {
        sums[POLICY_LOSS] -= logp * advantage;
        return -advantage;
    }
    float log_ratio = logp - old_logp, ratio = scalar_exp(log_ratio);
    float gain = ratio * advantage;
    float clipped_gain = clamp(ratio, 1 - clip, 1 + clip) * advantage;
    sums[POLICY_LOSS] -= clipped_gain < gain ? clipped_gain : gain;
    sums[APPROX_KL] += (ratio - 1) - log_ratio;
    sums[CLIP_FRACTION] += fabsf(ratio - 1) > clip;
    return clipped_gain < gain ? 0 : -gain;
}

KERNEL void accumulate_gradient(const ActorCritic *model, Pass *actor, Pass *critic, Likelihood *l,
                                const Experience *batch, const int64_t *rows, Part part, const Loss *loss,
                                float *gradient, double *sums) {
    const size_t inputs = model->critic.widths[0], outputs = model->actor.widths[model->actor.layers];
    const float share = 1 / (float)part.count, *std_factors = model->units + 2 * outputs;
    float *of_critic = gradient + mlp_size(&model->actor), *of_stds = of_critic + mlp_size(&model->critic);
    Standardiser advantages = standardiser(batch->advantage, rows, loss->standardise ? part.count : 0);

    for (size_t first = part.first; first < part.stop; first += BLOCK_ROWS) {
        size_t block = block_size(first, part.stop);
        for (size_t i = 0; i < block; i++)
            memcpy(input_row(critic, i), batch->features + rows[first + i] * inputs, inputs * sizeof(float));
        set_first_inputs(actor, input_row(critic, 0), block, padded(inputs));

        const float *params = forward_block(actor, block);
        clear_delta(actor, block);
        for (size_t i = 0; i < block; i++) {
            size_t row = (size_t)rows[first + i];
            const uint8_t *mask = batch->mask ? batch->mask + row * outputs : NULL;
            evaluate_action(l, model, params + i * padded(outputs), batch->actions + row * model->entries, mask);
            float advantage = (batch->advantage[row] - advantages.mean) * advantages.scale * batch->weight[row];
            float by_logp = share * policy_loss(l->logp, batch->logp[row], advantage, loss->clip, sums);
            float by_entropy = share * -loss->ent_coef, *delta = actor->delta + i * padded(outputs);
            sums[ENTROPY] += l->entropy;
            for (size_t at = 0; at < outputs; at++) {
                delta[at] = fmaf(by_logp, l->logp_slope[at], by_entropy * l->entropy_slope[at]);
                of_stds[at] = fmaf(fmaf(by_logp, l->logp_slope_of_std[at], by_entropy), std_factors[at], of_stds[at]);
            }
        }
        backward_block(actor, block, gradient);

        const float *values = forward_block(critic, block);
        clear_delta(critic, block);
        for (size_t i = 0; i < block; i++) {
            float error = values[i * PAD] - batch->target[rows[first + i]];
            sums[VALUE_LOSS] += error * error;
            critic->delta[i * PAD] = 2 * share * loss->vf_coef * error;
        }
        backward_block(critic, block, of_critic);
    }
}

KERNEL int actor_critic_gradient(const ActorCritic *model, const float *weights, const Experience *batch,
                                 const int64_t *rows, Part part, const Loss *loss, float *gradient, double *sums) {
    const size_t outputs = model->actor.widths[model->actor.layers];
    const size_t critic_at = mlp_size(&model->actor), stds_at = critic_at + mlp_size(&model->critic);
    Pass actor, critic;
    float *memory = calloc(5 * outputs, sizeof(float));
    int enough_memory = begin_pass(&actor, &model->actor, weights, TO_WEIGHTS);
    enough_memory &= begin_pass(&critic, &model->critic, weights + critic_at, TO_WEIGHTS) && memory;
    if (enough_memory) {
        Likelihood l = {0, 0, memory, memory + outputs, memory + 2 * outputs, memory + 3 * outputs,
                        memory + 4 * outputs};
        for (size_t at = 0; at < outputs; at++) {
            l.log_std[at] = fmaf(weights[stds_at + at], model->units[2 * outputs + at], model->units[3 * outputs + at]);
            l.inverse_std[at] = scalar_exp(-l.log_std[at]);
        }
        memset(gradient, 0, (stds_at + padded(outputs)) * sizeof(float));
        accumulate_gradient(model, &actor, &critic, &l, batch, rows, part, loss, gradient, sums);
    }
    free(memory), free(actor.memory), free(critic.memory);
    return enough_memory;
}
