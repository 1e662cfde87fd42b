/* Runs every kernel on seeded arrays of many shapes, with each set of instructions, and prints a hash of all the
 * results. Every array has its exact size, so that a sanitizer sees any access beyond one. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static uint64_t state, hash;
static size_t critic_only; /* how many more features a critic takes than its actor */

static uint32_t below(uint32_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % limit;
}

static void *allocations[200];
static size_t allocated;

static void *room(size_t count, size_t size) { return allocations[allocated++] = calloc(count, size); }

static float *numbers(size_t count, float scale) {
    float *values = room(count, sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = ((float)below(2001) - 1000) / 1000 * scale;
    return values;
}

static uint8_t *flags(size_t count) {
    uint8_t *values = room(count, 1);
    for (size_t i = 0; i < count; i++) values[i] = below(5) > 0;
    return values;
}

static void note(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

static void note_floats(const float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i] != values[i]) exit(2); /* equal NaNs would show nothing */
    note(values, count * sizeof(float));
}

static Mlp any_mlp(size_t outputs) {
    Mlp mlp = {1 + (int)below(4), (int)below(2), {0}};
    for (int layer = 0; layer < mlp.layers; layer++) mlp.widths[layer] = 1 + below(70);
    mlp.widths[mlp.layers] = outputs;
    return mlp;
}

static int32_t any_head(void) { return below(2) ? 1 + (int32_t)below(9) : below(2) ? GAUSSIAN : BERNOULLI; }

static Part any_part(size_t rows) { return (Part){below((uint32_t)rows / 3 + 1), rows, rows}; }

static void train_on_policy(const Kernels *kernels, int round) {
    size_t entries = 1 + below(4), rows = 1 + below(150), outputs = 0;
    int32_t *heads = room(entries, sizeof(int32_t));
    for (size_t i = 0; i < entries; i++) heads[i] = any_head(), outputs += heads[i] < 0 ? 1 : (size_t)heads[i];
    ActorCritic model = {.entries = entries, .heads = heads, .units = numbers(4 * outputs, 1)};
    model.critic = model.actor = any_mlp(outputs);
    model.critic.widths[0] += critic_only, model.critic.widths[model.critic.layers] = 1;

    size_t size = mlp_size(&model.actor) + mlp_size(&model.critic) + padded(outputs);
    float *weights = numbers(size, 0.2f), *gradient = numbers(size, 1);
    float *mean = numbers(size, 0), *square = numbers(size, 0);
    float *features = numbers(rows * model.critic.widths[0], 3), *actions = numbers(rows * entries, 0), *columns[4];
    for (int i = 0; i < 4; i++) columns[i] = numbers(rows, 2);
    for (size_t i = 0; i < rows * entries; i++) actions[i] = (float)below(2);
    int64_t *indices = room(rows, sizeof(int64_t));
    for (size_t i = 0; i < rows; i++) indices[i] = below((uint32_t)rows);

    const uint8_t *mask = round % 5 ? NULL : flags(rows * outputs);
    Experience batch = {features, actions, columns[0], columns[1], columns[2], columns[3], mask};
    Loss loss = {round % 3 ? 0.2f : 0, 0.5f, 0.01f, round % 4};
    for (uint64_t step = 1; step <= 5; step++) {
        double metrics[METRICS] = {0};
        if (!kernels->actor_critic(&model, weights, &batch, indices, any_part(rows), &loss, gradient, metrics)) exit(1);
        float factor = (float)(1 / kernels->norm(gradient, size));
        if (round % 3) kernels->adam(weights, gradient, mean, square, size, factor, 3e-3, 0.9, 0.999, 1e-5f, step);
        else kernels->rmsprop(weights, gradient, square, size, factor, 3e-4, 0.99, 1e-5f);
        note(metrics, sizeof metrics);
    }
    float *predicted = numbers(rows * outputs, 0);
    if (!kernels->forward(&model.actor, weights, round % 2 ? model.units : NULL, features, rows, predicted)) exit(1);
    note_floats(weights, size), note_floats(predicted, rows * outputs);
}

static void train_off_policy(const Kernels *kernels) {
    size_t entries = 1 + below(6), rows = 1 + below(150);
    int32_t *columns = room(2 * entries, sizeof(int32_t));
    for (size_t i = 0; i < 2 * entries; i++) columns[i] = (int32_t)(i / 2 + i % 2 * entries);
    SoftActorCritic m = {.entries = entries, .columns = columns, .lowest_log_std = -0.3f, .highest_log_std = 0.3f};
    m.critic = m.actor = any_mlp(2 * entries);
    size_t inputs = m.actor.widths[0] + critic_only;
    m.critic.widths[0] = inputs + entries, m.critic.widths[m.critic.layers] = 1;
    size_t actor = mlp_size(&m.actor), critics = 2 * mlp_size(&m.critic), size = actor + critics + PAD;
    float *weights = numbers(size, 0.2f), *targets = numbers(critics, 0.2f), *gradient = numbers(size, 1);
    float *noise = numbers(2 * rows * entries, 2), *columns_of[5];
    size_t widths[] = {inputs, entries, 1, 1, inputs};
    for (int i = 0; i < 5; i++) columns_of[i] = numbers(rows * widths[i], 1);
    Transitions batch = {columns_of[0], columns_of[1], columns_of[2], columns_of[3], columns_of[4]};
    double metrics[METRICS] = {0};
    if (!kernels->soft_actor_critic(&m, weights, targets, &batch, noise, any_part(rows), gradient, metrics)) exit(1);
    kernels->polyak(targets, weights + actor, critics, 0.1f);
    note_floats(gradient, size), note_floats(targets, critics);

    float *choices = numbers(rows, 0), *online = numbers(actor, 0.2f), *target = numbers(actor, 0.2f);
    for (size_t i = 0; i < rows; i++) choices[i] = (float)below(2 * (uint32_t)entries);
    batch.actions = choices, gradient = numbers(actor, 1);
    const uint8_t *mask = flags(rows * 2 * entries);
    if (!kernels->q_learning(&m.actor, online, target, &batch, mask, any_part(rows), gradient, metrics)) exit(1);
    note_floats(gradient, actor), note(metrics, sizeof metrics);
}

static void act(const Kernels *kernels, int round) {
    size_t entries = 1 + below(5), rows = 1 + below(40), width = 0;
    Entry *entry = room(entries, sizeof(Entry));
    for (Entry *e = entry; e < entry + entries; e++) {
        *e = (Entry){any_head(), (int32_t)width, (int32_t)width + 1};
        width += e->head == GAUSSIAN ? 2 : e->head == BERNOULLI ? 1 : (size_t)e->head;
    }
    float *ranges = numbers(2 * entries, 3);
    for (size_t i = 0; i < entries; i++) ranges[2 * i + 1] = (float)below(3);
    Distribution d = {entries, width, entry, ranges, round % 2 ? flags(rows) : NULL};
    uint64_t *keys = room(rows, sizeof(uint64_t)), *steps = room(rows, sizeof(uint64_t));
    for (size_t i = 0; i < rows; i++) steps[i] = below(1000), keys[i] = state;
    float *params = numbers(rows * width, 2), *noise = numbers(rows * width, 1);
    float *actions = numbers(rows * entries, 0), *logp = numbers(rows, 0);
    kernels->noise(&d, keys, steps, rows, noise);
    if (!kernels->sample(&d, params, noise, rows, actions)) exit(2);
    kernels->logp(&d, params, actions, rows, logp);
    note_floats(noise, rows * width), note_floats(actions, rows * entries), note_floats(logp, rows);
    kernels->exp(params, rows * width), note_floats(params, rows * width);
    kernels->log(params, rows * width), note_floats(params, rows * width);
}

static void prepare(const Kernels *kernels, int round) {
    size_t rows = 1 + below(30), width = padded(rows);
    float *narrow = numbers(rows * width, 9), *features = numbers(rows * width, 0), *columns[6];
    double *wide = room(rows * width, sizeof(double)), *table = room(3 * width, sizeof(double));
    for (size_t i = 0; i < rows * width; i++) wide[i] = narrow[i] / 3.0;
    for (size_t i = 0; i < width; i++) table[2 * width + i] = 5;
    kernels->moments(wide, rows, width, table, table + width);
    kernels->normalise(round % 2 ? narrow : NULL, wide, rows, width, table, features);
    kernels->orthonormalise(narrow, rows, width);
    note(table, 2 * width * sizeof(double)), note_floats(features, rows * width), note_floats(narrow, rows * width);

    for (int i = 0; i < 6; i++) columns[i] = numbers(rows, 1);
    uint8_t *terminated = flags(rows), *last = flags(rows);
    Trajectories batch = {rows, columns[0], columns[1], columns[2], columns[3], terminated, last};
    kernels->vtrace(&batch, 0.9, 0.8, columns[4], columns[5]);
    note_floats(columns[4], rows), note_floats(columns[5], rows);
}

/* With any argument, critics have features of their own. */
int main(int argc, char **argv) {
    const Kernels *sets[] = {portable_kernels(), vector_kernels(), avx512_kernels()};
    for (int set = 0; set < 3 && sets[set]; set++) {
        state = 1, hash = 0;
        for (int round = 0; round < 40; round++) {
            critic_only = argc > 1 ? 1 + below(20) : 0;
            train_on_policy(sets[set], round), train_off_policy(sets[set]);
            act(sets[set], round), prepare(sets[set], round);
            while (allocated) free(allocations[--allocated]);
        }
        printf("%s %016llx\n", sets[set]->name, (unsigned long long)hash);
    }
    return 0;
}
