/* What the kernels take and give. They trust every size, which module.c checks.
 *
 * Their bits are the same on every CPU, by three rules. Each sum is one chain of fused multiply-adds in a fixed order,
 * with vector lanes across outputs and never along a sum. tanh, exp and log are our own. The compiler may neither
 * contract nor reorder (-ffp-contract=off).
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

/* Its weights are the actor's, the critic's, and a padded row of log standard deviations, one for each output. */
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

typedef struct {
    double policy_loss, value_loss, entropy, approx_kl, clip_fraction;
} Metrics;

/* Those that return an int return 0 if memory ran out. An optimiser's arrays are padded. */
typedef struct {
    const char *name;
    int (*forward)(const Mlp *mlp, const float *weights, const float *inputs, size_t rows, float *outputs);
    int (*gradient)(const ActorCritic *model, const float *weights, const Experience *batch, const int64_t *rows,
                    size_t count, const Loss *loss, float *gradient, Metrics *metrics);
    double (*norm)(const float *values, size_t size);
    void (*adam)(float *weights, const float *gradient, float *mean, float *square, size_t size, float factor,
                 double rate, double beta1, double beta2, float epsilon, uint64_t step);
    void (*rmsprop)(float *weights, const float *gradient, float *square, size_t size, float factor, double rate,
                    double alpha, float epsilon);
    float (*exp)(float x);
    float (*log)(float x);
} Kernels;

const Kernels *portable_kernels(void);
const Kernels *vector_kernels(void); /* NULL on a CPU that has neither AVX2 nor NEON */

#endif
