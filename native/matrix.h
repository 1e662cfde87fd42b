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

enum { TILE_ROWS = 6, TILE_VECTORS = LANES > PAD ? 4 : 2 }; /* AVX-512 has twice the registers */

/* Inlined with constant sizes, its sums stay in registers. */
INLINE void multiply_tile(const Product *p, size_t row, size_t column, int rows, int columns) {
    Vector sums[TILE_ROWS][TILE_VECTORS];
    const int vectors = (columns + LANES - 1) / LANES;
    const float *left = p->left.values + row * p->left.row_step, *right = p->right + column;
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            sums[r][v] = load(p->start.values + (row + r) * p->start.row_step + column + v * LANES, columns);
    for (size_t k = 0; k < p->depth; k++) {
        for (int r = 0; r < rows; r++) {
            Vector factor = broadcast(left[r * p->left.row_step + k * p->left.column_step]);
            for (int v = 0; v < vectors; v++)
                sums[r][v] = fused(factor, load(right + k * p->width + v * LANES, columns), sums[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            store(p->out + (row + r) * p->width + column + v * LANES, columns, sums[r][v]);
}

/* As many strips of this width as fit from `column` on. Returns the column at which they end. */
INLINE size_t multiply_strips(const Product *p, size_t rows, size_t column, int columns) {
    for (; column + columns <= p->width; column += columns) {
        size_t row = 0;
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS) multiply_tile(p, row, column, TILE_ROWS, columns);
        for (; row + 4 <= rows; row += 4) multiply_tile(p, row, column, 4, columns);
        for (; row < rows; row++) multiply_tile(p, row, column, 1, columns);
    }
    return column;
}

KERNEL void multiply(Product p, size_t rows) {
    size_t column = multiply_strips(&p, rows, 0, TILE_VECTORS * LANES);
    if (TILE_VECTORS > 2) column = multiply_strips(&p, rows, column, 2 * LANES);
    column = multiply_strips(&p, rows, column, LANES);
    if (LANES > PAD) multiply_strips(&p, rows, column, PAD);
}
