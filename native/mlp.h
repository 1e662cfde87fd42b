/* An MLP's forward and backward passes, on a block of rows that is small enough to stay in the cache. */
#include <stdlib.h>

enum { BLOCK_ROWS = 64 };
typedef enum { FORWARD, TO_WEIGHTS, TO_INPUTS } Reach; /* how far back gradients are to go */

typedef struct {
    const Mlp *mlp;
    const float *weights[MAX_LAYERS];
    float *values[MAX_LAYERS + 1]; /* the inputs, and then each layer's outputs, in padded rows */
    float *transposed[MAX_LAYERS]; /* a row for each output, for the gradient of a layer's inputs */
    float *delta, *spare_delta;    /* the gradient of the outputs of the layer that the backward pass has reached */
    float *zeros, *memory;
} Pass;

/* Hands out the parts of `memory`, and returns how many floats they take. Without memory, it only counts. */
KERNEL size_t place_buffers(Pass *pass, float *memory, Reach backward) {
    const Mlp *mlp = pass->mlp;
    size_t used = 0, widest = 0;
#define TAKE(size) (used += (size), memory ? memory + used - (size) : NULL)
    for (int layer = 0; layer <= mlp->layers; layer++) {
        size_t width = padded(mlp->widths[layer]);
        pass->values[layer] = TAKE(BLOCK_ROWS * width);
        int has_delta = layer || backward == TO_INPUTS;
        if (has_delta && width > widest) widest = width;
        int is_transposed = backward && has_delta && layer < mlp->layers;
        if (is_transposed) pass->transposed[layer] = TAKE(mlp->widths[layer + 1] * width);
    }
    pass->zeros = TAKE(widest);
    pass->delta = TAKE(backward ? BLOCK_ROWS * widest : 0);
    pass->spare_delta = TAKE(backward ? BLOCK_ROWS * widest : 0);
#undef TAKE
    if (memory) memset(pass->zeros, 0, widest * sizeof(float));
    return used;
}

/* A strip of the source at a time, as a whole column of it would not stay in the cache. */
KERNEL void transpose(const float *weights, size_t inputs, size_t outputs, float *out) {
    for (size_t first = 0; first < inputs; first += PAD) {
        const float *strip = weights + first * padded(outputs);
        for (size_t output = 0; output < outputs; output++) {
            float *row = out + output * padded(inputs) + first;
            for (size_t i = 0; i < PAD; i++) row[i] = first + i < inputs ? strip[i * padded(outputs) + output] : 0;
        }
    }
}

/* Returns 0 if memory ran out. Either way, free `pass->memory` afterwards. */
KERNEL int begin_pass(Pass *pass, const Mlp *mlp, const float *weights, Reach backward) {
    const size_t line = 64; /* rows that begin at a cache line load more quickly */
    pass->mlp = mlp;
    size_t bytes = place_buffers(pass, NULL, backward) * sizeof(float);
    if (!(pass->memory = malloc(bytes + line))) return 0;
    place_buffers(pass, pass->memory + -(uintptr_t)pass->memory % line / sizeof(float), backward);
    for (int layer = 0; layer < mlp->layers; weights += layer_size(mlp, layer++)) {
        pass->weights[layer] = weights;
        if (backward == TO_INPUTS || (backward && layer))
            transpose(weights, mlp->widths[layer], mlp->widths[layer + 1], pass->transposed[layer]);
    }
    return 1;
}

INLINE size_t block_size(size_t first, size_t stop) { return stop - first < BLOCK_ROWS ? stop - first : BLOCK_ROWS; }

INLINE float *input_row(Pass *pass, size_t row) { return pass->values[0] + row * padded(pass->mlp->widths[0]); }

/* Fills `width` inputs of each row, from the input `at` on. */
KERNEL void set_inputs(Pass *pass, size_t at, const float *values, size_t rows, size_t width) {
    for (size_t row = 0; row < rows; row++)
        memcpy(input_row(pass, row) + at, values + row * width, width * sizeof(float));
}

/* Fills all inputs of each row, from the start of rows that may be wider. */
KERNEL void set_first_inputs(Pass *pass, const float *values, size_t rows, size_t width) {
    size_t inputs = pass->mlp->widths[0];
    if (width == padded(inputs)) { /* the padding is never read */
        memcpy(input_row(pass, 0), values, rows * width * sizeof(float));
        return;
    }
    for (size_t row = 0; row < rows; row++) memcpy(input_row(pass, row), values + row * width, inputs * sizeof(float));
}

/* Returns the gradient of the outputs, as zeros in padded rows, for the caller to fill in. */
KERNEL float *clear_delta(Pass *pass, size_t rows) {
    return memset(pass->delta, 0, rows * padded(pass->mlp->widths[pass->mlp->layers]) * sizeof(float));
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
        for (size_t at = 0, size = rows * width; layer + 1 < mlp->layers && at < size; at += LANES) {
            Vector x = load(out + at, size - at), zero = broadcast(0);
            store(out + at, size - at, mlp->relu ? choose(x < zero, zero, x) : vector_tanh(x));
        }
    }
    return pass->values[mlp->layers];
}

/* Adds to `gradient`, which is laid out as the weights are. Given none, it returns that of the inputs instead. */
KERNEL const float *backward_block(Pass *pass, size_t rows, float *gradient) {
    static const float one = 1;
    const Mlp *mlp = pass->mlp;
    float *delta = pass->delta, *earlier = pass->spare_delta;
    for (int layer = mlp->layers - 1; layer >= 0; layer--) {
        size_t inputs = mlp->widths[layer], outputs = mlp->widths[layer + 1], width = padded(outputs);
        const float *x = pass->values[layer];
        if (gradient) {
            float *of_weights = gradient + (pass->weights[layer] - pass->weights[0]);
            float *of_biases = of_weights + inputs * width;
            multiply((Product){of_weights, {x, 1, padded(inputs)}, {of_weights, width, 1}, delta, rows, width}, inputs);
            multiply((Product){of_biases, {&one, 0, 0}, {of_biases, 0, 1}, delta, rows, width}, 1);
            if (!layer) break;
        }

        Strided left = {delta, width, 1}, zeros = {pass->zeros, 0, 1};
        multiply((Product){earlier, left, zeros, pass->transposed[layer], outputs, padded(inputs)}, rows);
        for (size_t at = 0, size = rows * padded(inputs); layer && at < size; at += LANES) {
            Vector y = load(x + at, size - at), d = load(earlier + at, size - at), zero = broadcast(0);
            store(earlier + at, size - at, mlp->relu ? choose(y > zero, d, zero) : d * fused(-y, y, broadcast(1)));
        }
        float *used = delta;
        delta = earlier, earlier = used;
    }
    return delta;
}

/* `units`, if there are any, are four rows: the outputs' lowest and highest values, and then factors and offsets. */
KERNEL int mlp_forward(const Mlp *mlp, const float *weights, const float *units, const float *inputs, size_t rows,
                       float *outputs) {
    Pass pass;
    size_t width = mlp->widths[mlp->layers];
    int enough_memory = begin_pass(&pass, mlp, weights, FORWARD);
    for (size_t first = 0; enough_memory && first < rows; first += BLOCK_ROWS) {
        size_t count = block_size(first, rows);
        set_inputs(&pass, 0, inputs + first * mlp->widths[0], count, mlp->widths[0]);
        const float *block = forward_block(&pass, count);
        for (size_t row = 0; row < count; row++, block += padded(width)) {
            for (size_t at = 0; at < width; at++) {
                float x = units ? clamp(block[at], units[at], units[width + at]) : block[at];
                *outputs++ = units ? fmaf(x, units[2 * width + at], units[3 * width + at]) : x;
            }
        }
    }
    free(pass.memory);
    return enough_memory;
}

/* The dot product of two padded arrays. It keeps PAD sums, however many lanes a vector has. */
KERNEL double dot(const float *a, const float *b, size_t size) {
    Vector sums[(PAD + LANES - 1) / LANES] = {{0}};
    for (size_t at = 0; at < size; at += PAD)
        for (int lane = 0; lane < PAD; lane += LANES)
            sums[lane / LANES] = fused(load(a + at + lane, PAD), load(b + at + lane, PAD), sums[lane / LANES]);
    double total = 0;
    for (int lane = 0; lane < PAD; lane++) total += sums[lane / LANES][lane % LANES];
    return total;
}

/* For initial weights: Gram and Schmidt's process on padded rows, each taken twice to make up for its rounding. */
KERNEL void orthonormalise(float *vectors, size_t count, size_t width) {
    for (size_t turn = 0; turn < 2 * count; turn++) {
        float *own = vectors + turn / 2 * width;
        for (const float *other = vectors; other < own; other += width) {
            Vector overlap = broadcast((float)-dot(own, other, width));
            for (size_t at = 0; at < width; at += LANES)
                store(own + at, width - at, fused(overlap, load(other + at, width - at), load(own + at, width - at)));
        }
        float length = (float)sqrt(dot(own, own, width));
        for (size_t at = 0; length > 0 && at < width; at++) own[at] /= length;
    }
}
