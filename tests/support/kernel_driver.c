/* Trains seeded networks of many shapes with each set of kernels, and prints a hash of all the results.
 * Every array has its exact size, so that a sanitizer sees any access beyond one. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static uint64_t state, hash;

static uint32_t below(uint32_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % limit;
}

static float *numbers(size_t count, float scale) {
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = ((float)below(2001) - 1000) / 1000 * scale;
    return values;
}

static void note(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

static void train(const Kernels *kernels, int round) {
    size_t entries = 1 + below(4), rows = 1 + below(150), outputs = 0;
    int32_t *heads = malloc(entries * sizeof(int32_t));
    for (size_t i = 0; i < entries; i++) {
        heads[i] = below(2) ? 1 + (int32_t)below(9) : below(2) ? GAUSSIAN : BERNOULLI;
        outputs += heads[i] < 0 ? 1 : (size_t)heads[i];
    }
    float *units = numbers(4 * outputs, 1);
    ActorCritic model = {.entries = entries, .heads = heads, .units = units};
    model.actor = (Mlp){1 + (int)below(4), round % 2, {0}};
    for (int layer = 0; layer < model.actor.layers; layer++) model.actor.widths[layer] = 1 + below(70);
    model.critic = model.actor;
    model.actor.widths[model.actor.layers] = outputs, model.critic.widths[model.critic.layers] = 1;

    size_t size = mlp_size(&model.actor) + mlp_size(&model.critic) + padded(outputs);
    float *weights = numbers(size, 0.2f), *gradient = malloc(size * sizeof(float));
    float *mean = calloc(size, sizeof(float)), *square = calloc(size, sizeof(float));
    float *features = numbers(rows * model.actor.widths[0], 3), *actions = numbers(rows * entries, 0);
    float *columns[4], *predicted = malloc(rows * outputs * sizeof(float));
    for (int i = 0; i < 4; i++) columns[i] = numbers(rows, 2);
    for (size_t i = 0; i < rows * entries; i++) actions[i] = (float)below(2);
    uint8_t *mask = malloc(rows * outputs);
    for (size_t i = 0; i < rows * outputs; i++) mask[i] = below(9) > 0;
    int64_t *indices = malloc(rows * sizeof(int64_t));
    for (size_t i = 0; i < rows; i++) indices[i] = below((uint32_t)rows);

    Experience batch = {features, actions, columns[0], columns[1], columns[2], columns[3], round % 5 ? NULL : mask};
    Loss loss = {round % 3 ? 0.2f : 0, 0.5f, 0.01f, round % 4};
    for (uint64_t step = 1; step <= 5; step++) {
        Metrics metrics;
        if (!kernels->gradient(&model, weights, &batch, indices, rows, &loss, gradient, &metrics)) exit(1);
        double norm = kernels->norm(gradient, size);
        if (!(norm > 0 && norm < 1e30)) exit(2); /* equal NaNs would show nothing */
        float factor = (float)(1 / norm);
        if (round % 3) kernels->adam(weights, gradient, mean, square, size, factor, 3e-3, 0.9, 0.999, 1e-5f, step);
        else kernels->rmsprop(weights, gradient, square, size, factor, 3e-4, 0.99, 1e-5f);
        note(&metrics, sizeof metrics);
    }
    if (!kernels->forward(&model.actor, weights, features, rows, predicted)) exit(1);
    note(weights, size * sizeof(float)), note(predicted, rows * outputs * sizeof(float));

    void *all[] = {heads, units, weights, gradient, mean, square, features, actions, predicted, mask, indices};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]);
    for (int i = 0; i < 4; i++) free(columns[i]);
}

int main(void) {
    const Kernels *sets[] = {portable_kernels(), vector_kernels()};
    for (int set = 0; set < 2 && sets[set]; set++) {
        state = 1, hash = 0;
        for (int round = 0; round < 40; round++) train(sets[set], round);
        printf("%s %016llx\n", sets[set]->name, (unsigned long long)hash);
    }
    return 0;
}
