/* An MLP's forward and backward passes, on a block of rows that is small enough to stay in the cache. */
#include <stdlib.h>

enum { BLOCK_ROWS = 64 };

typedef struct {
    const Mlp *mlp;
    const float *weights[MAX_LAYERS];
    float *values[MAX_LAYERS + 1]; /* the inputs, and then each layer's outputs, in padded rows */
    float *transposed[MAX_LAYERS]; /* a row for each output, for the gradient of a layer's inputs */
    float *delta, *spare_delta;    /* the gradient of the outputs of the layer that the backward pass has reached */
    float *zeros, *memory;
} Pass;

/* Hands out the parts of `memory`, and returns how many floats they take. Without memory, it only counts. */
KERNEL size_t place_buffers(Pass *pass, float *memory, int backward) {
    const Mlp *mlp = pass->mlp;
    size_t used = 0, widest = 0;
#define TAKE(size) (used += (size), memory ? memory + used - (size) : NULL)
    for (int layer = 0; layer <= mlp->layers; layer++) {
        size_t width = padded(mlp->widths[layer]);
        pass->values[layer] = TAKE(BLOCK_ROWS * width);
        if (layer && width > widest) widest = width;
        if (backward && layer && layer < mlp->layers) pass->transposed[layer] = TAKE(mlp->widths[layer + 1] * width);
    }
    pass->zeros = TAKE(widest);
    pass->delta = TAKE(backward ? BLOCK_ROWS * widest : 0);
    pass->spare_delta = TAKE(backward ? BLOCK_ROWS * widest : 0);
#undef TAKE
    if (memory) memset(pass->zeros, 0, widest * sizeof(float));
    return used;
}

/* Returns 0 if memory ran out. Either way, free `pass->memory` afterwards. */
KERNEL int begin_pass(Pass *pass, const Mlp *mlp, const float *weights, int backward) {
    const size_t line = 64; /* rows that begin at a cache line load more quickly */
    pass->mlp = mlp;
    size_t bytes = place_buffers(pass, NULL, backward) * sizeof(float);
    if (!(pass->memory = malloc(bytes + line))) return 0;
    place_buffers(pass, pass->memory + -(uintptr_t)pass->memory % line / sizeof(float), backward);
    for (int layer = 0; layer < mlp->layers; weights += layer_size(mlp, layer++)) {
        size_t inputs = mlp->widths[layer], outputs = mlp->widths[layer + 1];
        pass->weights[layer] = weights;
        for (size_t output = 0; backward && layer && output < outputs; output++) {
            float *row = pass->transposed[layer] + output * padded(inputs);
            for (size_t input = 0; input < inputs; input++) row[input] = weights[input * padded(outputs) + output];
            for (size_t input = inputs; input < padded(inputs); input++) row[input] = 0;
        }
    }
    return 1;
}

KERNEL void set_input(Pass *pass, size_t row, const float *values) {
    size_t width = pass->mlp->widths[0];
    memcpy(pass->values[0] + row * padded(width), values, width * sizeof(float));
}

/* Returns the outputs, in padded rows. */
KERNEL const float *forward_block(Pass *pass, size_t rows) {
    const Mlp *mlp = pass->mlp;
    for (int layer = 0; layer < mlp->layers; layer++) {
        size_t inputs = mlp->widths[layer], width = padded(mlp->widths[layer + 1]);
        const float *weights = pass->weights[layer];
        float *out = pass->values[layer + 1];
        Strided left = {pass->values[layer], padded(inputs), 1}, biases = {weights + inputs * width, 0, 1};
        multiply((Product){out, left, biases, weights, inputs, width}, rows);
        for (size_t at = 0; layer + 1 < mlp->layers && at < rows * width; at += LANES) {
            Vector x = load(out + at), zero = broadcast(0);
            store(out + at, mlp->relu ? choose(x < zero, zero, x) : vector_tanh(x));
        }
    }
    return pass->values[mlp->layers];
}

/* Adds to `gradient`, which is laid out as the weights are. `pass->delta` has that of the outputs, in padded rows. */
KERNEL void backward_block(Pass *pass, size_t rows, float *gradient) {
    static const float one = 1;
    const Mlp *mlp = pass->mlp;
    float *delta = pass->delta, *earlier = pass->spare_delta;
    for (int layer = mlp->layers - 1; layer >= 0; layer--) {
        size_t inputs = mlp->widths[layer], outputs = mlp->widths[layer + 1], width = padded(outputs);
        float *of_weights = gradient + (pass->weights[layer] - pass->weights[0]);
        float *of_biases = of_weights + inputs * width;
        const float *x = pass->values[layer];
        multiply((Product){of_weights, {x, 1, padded(inputs)}, {of_weights, width, 1}, delta, rows, width}, inputs);
        multiply((Product){of_biases, {&one, 0, 0}, {of_biases, 0, 1}, delta, rows, width}, 1);
        if (!layer) break;

        Strided left = {delta, width, 1}, zeros = {pass->zeros, 0, 1};
        multiply((Product){earlier, left, zeros, pass->transposed[layer], outputs, padded(inputs)}, rows);
        for (size_t at = 0; at < rows * padded(inputs); at += LANES) {
            Vector y = load(x + at), d = load(earlier + at), zero = broadcast(0);
            store(earlier + at, mlp->relu ? choose(y > zero, d, zero) : d * fused(-y, y, broadcast(1)));
        }
        float *used = delta;
        delta = earlier, earlier = used;
    }
}

KERNEL int mlp_forward(const Mlp *mlp, const float *weights, const float *inputs, size_t rows, float *outputs) {
    Pass pass;
    size_t width = mlp->widths[mlp->layers];
    int enough_memory = begin_pass(&pass, mlp, weights, 0);
    for (size_t first = 0; enough_memory && first < rows; first += BLOCK_ROWS) {
        size_t count = rows - first < BLOCK_ROWS ? rows - first : BLOCK_ROWS;
        for (size_t row = 0; row < count; row++) set_input(&pass, row, inputs + (first + row) * mlp->widths[0]);
        const float *block = forward_block(&pass, count);
        for (size_t row = 0; row < count; row++)
            memcpy(outputs + (first + row) * width, block + row * padded(width), width * sizeof(float));
    }
    free(pass.memory);
    return enough_memory;
}
