/* Each of portable.c, vectorised.c and avx512.c includes this, after choosing the instructions. The order matters. */
#include "kernels.h"

#include "vector.h"

#include "elementary.h"
#include "matrix.h"

#include "heads.h"
#include "mlp.h"

#include "actor_critic.h"
#include "off_policy.h"
#include "optimisers.h"
#include "sampling.h"
#include "statistics.h"

static const Kernels kernels = {
    .name = INSTRUCTIONS,
    .exp = exp_each,
    .log = log_each,
    .normalise = normalise,
    .forward = mlp_forward,
    .noise = draw_noise,
    .sample = sample_actions,
    .logp = logp_of_actions,
    .moments = moments,
    .vtrace = vtrace,
    .orthonormalise = orthonormalise,
    .actor_critic = actor_critic_gradient,
    .q_learning = q_learning_gradient,
    .soft_actor_critic = soft_actor_critic_gradient,
    .norm = gradient_norm,
    .adam = adam_step,
    .rmsprop = rmsprop_step,
    .polyak = polyak_step,
};
