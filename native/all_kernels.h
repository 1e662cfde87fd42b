/* portable.c and vectorised.c each include this, after they have chosen the instructions. The order matters. */
#include "kernels.h"

#include "vector.h"

#include "elementary.h"
#include "matrix.h"

#include "heads.h"
#include "mlp.h"

#include "actor_critic.h"
#include "optimisers.h"

static const Kernels kernels = {
    INSTRUCTIONS, mlp_forward, actor_critic_gradient, gradient_norm, adam_step, rmsprop_step, scalar_exp, scalar_log,
};
