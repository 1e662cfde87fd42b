/* What the kernels take and give. They trust every size, which module.c checks.
 *
 * Their bits are the same on every CPU, by three rules. Each sum is one chain of fused multiply-adds in a fixed order,
 * with vector lanes across outputs and never along a sum. tanh, exp, log and cos are our own. The compiler may
 * neither contract nor reorder (-ffp-contract=off).
 */
#ifndef ROLLMQ_KERNELS_H
#define ROLLMQ_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_LAYERS = 64, MAX_WIDTH = 1 << 20, PAD = 8 };

static inline size_t padded(size_t width) { return (width + PAD - 1) / PAD * PAD; }

/* Each layer's weights are a row for each input and then a row of biases. Rows are padded with zeros. */
typedef struct {
    int layers, relu; /* tanh or relu follows every layer but the last */
    size_t widths[MAX_LAYERS + 1];
} Mlp;

static inline size_t layer_size(const Mlp *mlp, int layer) {
    return (mlp->widths[layer] + 1) * padded(mlp->widths[layer + 1]);
}

static inline size_t mlp_size(const Mlp *mlp) {
    size_t size = 0;
    for (int layer = 0; layer < mlp->layers; layer++) size += layer_size(mlp, layer);
    return size;
}

/* Each entry of an action has a head. A Gaussian or a Bernoulli takes one of the actor's outputs, and a categorical
 * head, which is written as its number of choices, takes that many. */
enum { GAUSSIAN = -1, BERNOULLI = -2 };

/* Its weights are the actor's, the critic's, and a padded row of log standard deviations, one for each output.
 * Here and in SAC, a critic takes a whole row of features, and the actor as many of the first as it has inputs. */
typedef struct {
    Mlp actor, critic;
    size_t entries;
    const int32_t *heads;
    const float *units; /* four rows as wide as the outputs: the means' factors and offsets, and the log stds' */
} ActorCritic;

/* The columns of a batch. A categorical action is its index. */
typedef struct {
    const float *features, *actions, *logp, *advantage, *weight, *target;
    const uint8_t *mask; /* or NULL */
} Experience;

typedef struct {
    float clip; /* PPO's; with 0 the loss is the plain policy gradient's */
    float vf_coef, ent_coef;
    int standardise; /* the advantages, within the minibatch */
} Loss;

/* The rows of a minibatch that one call works on. It gives their share of the gradient, and adds to the metrics. */
typedef struct {
    size_t first, stop, count;
} Part;

enum { METRICS = 5 }; /* each kernel says what they are */

/* A minibatch from a replay buffer. A categorical action is its index, and a continuous one is scaled to [-1, 1]. */
typedef struct {
    const float *features, *actions, *reward, *discount, *next_features;
} Transitions;

/* Its weights are the actor's, each critic's, and a padded row that begins with the logarithm of the temperature. */
typedef struct {
    Mlp actor, critic;
    size_t entries;
    const int32_t *columns; /* among the actor's outputs: each entry's mean, and then its log standard deviation */
    float lowest_log_std, highest_log_std;
} SoftActorCritic;

/* Where the distribution of one entry of an action lies in a row of a policy's parameters. */
typedef struct {
    int32_t head, column, std_column;
} Entry;

typedef struct {
    size_t entries, width;
    const Entry *entry;
    const float *ranges;   /* for each entry, the middle of its range and half its length, which may be 0 */
    const uint8_t *squash; /* for each row, whether its Gaussians' samples go through tanh; or NULL for none */
} Distribution;

/* The rows of a batch, by trajectory and time. `last` marks those at which a trajectory ends or is cut. */
typedef struct {
    size_t rows;
    const float *reward, *value, *next_value, *weight;
    const uint8_t *terminated, *last;
} Trajectories;

/* Unless a comment says otherwise, those that return an int return 0 if memory ran out. */
typedef struct {
    const char *name;
    void (*exp)(float *values, size_t size);
    void (*log)(float *values, size_t size);
    void (*normalise)(const float *narrow, const double *wide, size_t rows, size_t width, const double *table,
                      float *features);
    int (*forward)(const Mlp *mlp, const float *weights, const float *units, const float *inputs, size_t rows,
                   float *outputs);
    void (*noise)(const Distribution *d, const uint64_t *keys, const uint64_t *steps, size_t rows, float *noise);
    int (*sample)(const Distribution *d, const float *params, const float *noise, size_t rows, float *actions);
    void (*logp)(const Distribution *d, const float *params, const float *actions, size_t rows, float *logp);
    void (*moments)(const double *values, size_t rows, size_t width, double *mean, double *variance);
    void (*vtrace)(const Trajectories *batch, double gamma, double lambda, float *target, float *advantage);
    void (*orthonormalise)(float *vectors, size_t count, size_t width);
    int (*actor_critic)(const ActorCritic *model, const float *weights, const Experience *batch, const int64_t *rows,
                        Part part, const Loss *loss, float *gradient, double *metrics);
    int (*q_learning)(const Mlp *mlp, const float *weights, const float *target_weights, const Transitions *batch,
                      const uint8_t *next_mask, Part part, float *gradient, double *metrics);
    int (*soft_actor_critic)(const SoftActorCritic *model, const float *weights, const float *target_weights,
                             const Transitions *batch, const float *noise, Part part, float *gradient, double *metrics);
    /* The arrays of these four are padded. */
    double (*norm)(const float *values, size_t size);
    void (*adam)(float *weights, const float *gradient, float *mean, float *square, size_t size, float factor,
                 double rate, double beta1, double beta2, float epsilon, uint64_t step);
    void (*rmsprop)(float *weights, const float *gradient, float *square, size_t size, float factor, double rate,
                    double alpha, float epsilon);
    void (*polyak)(float *targets, const float *weights, size_t size, float share);
} Kernels;

const Kernels *portable_kernels(void);
const Kernels *vector_kernels(void); /* NULL on a CPU that has neither AVX2 nor NEON */
const Kernels *avx512_kernels(void); /* NULL on a CPU that lacks it */

#endif
