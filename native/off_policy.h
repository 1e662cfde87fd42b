/* The losses of DQN and SAC on one minibatch, and their gradients. */

enum { CHOSEN_Q = 0 }; /* DQN's metric beside VALUE_LOSS */
enum { ALPHA = 3 };    /* SAC's beside POLICY_LOSS, VALUE_LOSS and ENTROPY */

KERNEL const float *forward_rows(Pass *pass, const float *features, size_t first, size_t rows) {
    set_inputs(pass, 0, features + first * pass->mlp->widths[0], rows, pass->mlp->widths[0]);
    return forward_block(pass, rows);
}

KERNEL int q_learning_gradient(const Mlp *mlp, const float *weights, const float *target_weights,
                               const Transitions *batch, const uint8_t *next_mask, Part part, float *gradient,
                               double *sums) {
    const size_t choices = mlp->widths[mlp->layers], width = padded(choices);
    Pass online, target;
    int enough_memory = begin_pass(&online, mlp, weights, TO_WEIGHTS);
    enough_memory &= begin_pass(&target, mlp, target_weights, FORWARD);
    memset(gradient, 0, mlp_size(mlp) * sizeof(float));
    for (size_t first = part.first; enough_memory && first < part.stop; first += BLOCK_ROWS) {
        size_t block = block_size(first, part.stop);
        float targets[BLOCK_ROWS];
        const float *q = forward_rows(&online, batch->next_features, first, block);
        const float *next_value = forward_rows(&target, batch->next_features, first, block);
        for (size_t i = 0, row = first; i < block; i++, row++) {
            size_t best = 0;
            float highest = -INFINITY;
            for (size_t at = 0; at < choices; at++)
                if (next_mask[row * choices + at] && q[i * width + at] > highest)
                    best = at, highest = q[i * width + at];
            targets[i] = fmaf(batch->discount[row], next_value[i * width + best], batch->reward[row]);
        }

        q = forward_rows(&online, batch->features, first, block);
        float *delta = clear_delta(&online, block);
        for (size_t i = 0; i < block; i++) {
            size_t chosen = i * width + (size_t)batch->actions[first + i];
            float error = q[chosen] - targets[i];
            sums[VALUE_LOSS] += error * error, sums[CHOSEN_Q] += q[chosen];
            delta[chosen] = 2 * error / (float)part.count;
        }
        backward_block(&online, block, gradient);
    }
    free(online.memory), free(target.memory);
    return enough_memory;
}

typedef struct {
    const SoftActorCritic *model;
    Pass actor, critics[2], targets[2];
    const float *params, *values[2]; /* the last outputs of the actor, and of a pair of critics */
    float logp[BLOCK_ROWS];
} SoftPasses;

INLINE size_t feature_width(const SoftActorCritic *m) { return m->critic.widths[0] - m->entries; }

/* The critics take the features and then the action, which the caller has given to the first of them. */
KERNEL void forward_pair(SoftPasses *p, Pass *pair, const float *features, size_t rows) {
    set_inputs(&pair[0], 0, features, rows, feature_width(p->model));
    memcpy(input_row(&pair[1], 0), input_row(&pair[0], 0), rows * padded(p->model->critic.widths[0]) * sizeof(float));
    for (int k = 0; k < 2; k++) p->values[k] = forward_block(&pair[k], rows);
}

/* Samples squashed actions, notes their log-densities, and has a pair of critics judge them. */
KERNEL void act_and_judge(SoftPasses *p, Pass *pair, const float *features, const float *noise, size_t rows) {
    const SoftActorCritic *m = p->model;
    set_first_inputs(&p->actor, features, rows, feature_width(m));
    p->params = forward_block(&p->actor, rows);
    for (size_t i = 0; i < rows; i++) {
        const float *params = p->params + i * padded(m->actor.widths[m->actor.layers]);
        p->logp[i] = 0;
        for (size_t entry = 0; entry < m->entries; entry++, noise++) {
            float log_std = clamp(params[m->columns[2 * entry + 1]], m->lowest_log_std, m->highest_log_std);
            float u = fmaf(scalar_exp(log_std), *noise, params[m->columns[2 * entry]]);
            float log_jacobian = 2 * (0.693147181f - u - softplus(-2 * u));
            p->logp[i] += fmaf(-0.5f * *noise, *noise, -HALF_LOG_TAU) - log_std - log_jacobian;
            input_row(&pair[0], i)[feature_width(m) + entry] = scalar_tanh(u);
        }
    }
    forward_pair(p, pair, features, rows);
}

INLINE int lower_critic(const SoftPasses *p, size_t i) { return p->values[1][i * PAD] < p->values[0][i * PAD]; }

KERNEL void fit_critics(SoftPasses *p, const Transitions *batch, const float *noise, size_t first, size_t rows,
                        float alpha, float share, float *gradient, double *sums) {
    const size_t inputs = feature_width(p->model), entries = p->model->entries;
    float targets[BLOCK_ROWS];
    act_and_judge(p, p->targets, batch->next_features + first * inputs, noise, rows);
    for (size_t i = 0; i < rows; i++) {
        float next_value = fmaf(-alpha, p->logp[i], p->values[lower_critic(p, i)][i * PAD]);
        targets[i] = fmaf(batch->discount[first + i], next_value, batch->reward[first + i]);
    }
    set_inputs(&p->critics[0], inputs, batch->actions + first * entries, rows, entries);
    forward_pair(p, p->critics, batch->features + first * inputs, rows);
    for (int k = 0; k < 2; k++) {
        float *delta = clear_delta(&p->critics[k], rows);
        for (size_t i = 0; i < rows; i++) {
            float error = p->values[k][i * PAD] - targets[i];
            sums[VALUE_LOSS] += error * error / 2;
            delta[i * PAD] = share * error;
        }
        backward_block(&p->critics[k], rows, gradient + k * mlp_size(&p->model->critic));
    }
}

KERNEL void improve_actor(SoftPasses *p, const float *features, const float *noise, size_t rows, float alpha,
                          float share, float *gradient, double *sums) {
    const SoftActorCritic *m = p->model;
    const size_t inputs = feature_width(m), width = padded(m->actor.widths[m->actor.layers]);
    const float *slopes[2]; /* of the loss, by each critic's inputs */
    act_and_judge(p, p->critics, features, noise, rows);
    for (int k = 0; k < 2; k++) {
        float *delta = clear_delta(&p->critics[k], rows);
        for (size_t i = 0; i < rows; i++) delta[i * PAD] = -share;
        slopes[k] = backward_block(&p->critics[k], rows, NULL);
    }
    float *delta = clear_delta(&p->actor, rows);
    for (size_t i = 0; i < rows; i++) {
        int lower = lower_critic(p, i);
        sums[POLICY_LOSS] += fmaf(alpha, p->logp[i], -p->values[lower][i * PAD]);
        sums[ENTROPY] -= p->logp[i], sums[ALPHA] += alpha;
        for (size_t entry = 0; entry < m->entries; entry++, noise++) {
            size_t mean_at = i * width + (size_t)m->columns[2 * entry];
            size_t std_at = i * width + (size_t)m->columns[2 * entry + 1];
            float action = input_row(&p->critics[0], i)[inputs + entry], log_std = p->params[std_at];
            float slope = slopes[lower][i * padded(m->critic.widths[0]) + inputs + entry];
            delta[mean_at] = fmaf(slope, fmaf(-action, action, 1), 2 * share * alpha * action);
            if (log_std >= m->lowest_log_std && log_std <= m->highest_log_std)
                delta[std_at] = fmaf(delta[mean_at], scalar_exp(log_std) * *noise, -share * alpha);
        }
    }
    backward_block(&p->actor, rows, gradient);
}

/* `noise` is standard normal: a row for each next observation, and then one for each observation. */
KERNEL int soft_actor_critic_gradient(const SoftActorCritic *m, const float *weights, const float *target_weights,
                                      const Transitions *batch, const float *noise, Part part, float *gradient,
                                      double *sums) {
    const size_t critics_at = mlp_size(&m->actor), critic_size = mlp_size(&m->critic);
    const size_t alpha_at = critics_at + 2 * critic_size;
    const float alpha = scalar_exp(weights[alpha_at]), share = 1 / (float)part.count;
    SoftPasses p = {.model = m};
    int enough_memory = begin_pass(&p.actor, &m->actor, weights, TO_WEIGHTS);
    for (size_t k = 0; k < 2; k++) {
        enough_memory &= begin_pass(&p.critics[k], &m->critic, weights + critics_at + k * critic_size, TO_INPUTS);
        enough_memory &= begin_pass(&p.targets[k], &m->critic, target_weights + k * critic_size, FORWARD);
    }
    memset(gradient, 0, (alpha_at + PAD) * sizeof(float));
    for (size_t first = part.first; enough_memory && first < part.stop; first += BLOCK_ROWS) {
        size_t rows = block_size(first, part.stop);
        const float *own_noise = noise + (part.count + first) * m->entries;
        fit_critics(&p, batch, noise + first * m->entries, first, rows, alpha, share, gradient + critics_at, sums);
        improve_actor(&p, batch->features + first * feature_width(m), own_noise, rows, alpha, share, gradient, sums);
        /* The entropy's target is minus the action's size. */
        for (size_t i = 0; i < rows; i++) gradient[alpha_at] += share * ((float)m->entries - p.logp[i]);
    }
    free(p.actor.memory);
    for (int k = 0; k < 2; k++) free(p.critics[k].memory), free(p.targets[k].memory);
    return enough_memory;
}
