/* The one matrix product from which layers, and both of their gradients, are made. */

typedef struct {
    const float *values;
    size_t row_step, column_step;
} Strided;

/* out = start + left * right. `width`, which is padded, is the length of the rows of `right` and of `out`. */
typedef struct {
    float *out;
    Strided left, start; /* a row_step of 0 repeats a row of biases; start's column_step is 1 */
    const float *right;
    size_t depth, width;
} Product;

enum { TILE_ROWS = 6, TILE_VECTORS = 2 };

/* Inlined with constant sizes, its sums stay in registers. */
INLINE void multiply_tile(const Product *p, size_t row, size_t column, int rows, int vectors) {
    Vector sums[TILE_ROWS][TILE_VECTORS];
    const float *left = p->left.values + row * p->left.row_step, *right = p->right + column;
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            sums[r][v] = load(p->start.values + (row + r) * p->start.row_step + column + v * LANES);
    for (size_t k = 0; k < p->depth; k++) {
        for (int r = 0; r < rows; r++) {
            Vector factor = broadcast(left[r * p->left.row_step + k * p->left.column_step]);
            for (int v = 0; v < vectors; v++)
                sums[r][v] = fused(factor, load(right + k * p->width + v * LANES), sums[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) store(p->out + (row + r) * p->width + column + v * LANES, sums[r][v]);
}

INLINE void multiply_columns(const Product *p, size_t rows, size_t column, int vectors) {
    size_t row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS) multiply_tile(p, row, column, TILE_ROWS, vectors);
    for (; row + 4 <= rows; row += 4) multiply_tile(p, row, column, 4, vectors);
    for (; row < rows; row++) multiply_tile(p, row, column, 1, vectors);
}

KERNEL void multiply(Product p, size_t rows) {
    size_t column = 0;
    for (; column + TILE_VECTORS * LANES <= p.width; column += TILE_VECTORS * LANES)
        multiply_columns(&p, rows, column, TILE_VECTORS);
    for (; column < p.width; column += LANES) multiply_columns(&p, rows, column, 1);
}
