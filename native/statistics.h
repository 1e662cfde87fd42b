/* The normalisers and the advantages, in double precision. */

/* The values are `narrow` or else `wide`. `table` has three rows: their means, their scales, and the limits after. */
KERNEL void normalise(const float *narrow, const double *wide, size_t rows, size_t width, const double *table,
                      float *features) {
    for (size_t row = 0, at = 0; row < rows; row++) {
        for (size_t column = 0; column < width; column++, at++) {
            double x = ((narrow ? narrow[at] : wide[at]) - table[column]) * table[width + column];
            double limit = table[2 * width + column];
            features[at] = (float)(x < -limit ? -limit : x > limit ? limit : x);
        }
    }
}

/* Of each column. */
KERNEL void moments(const double *values, size_t rows, size_t width, double *mean, double *variance) {
    for (size_t column = 0; column < width; column++) mean[column] = variance[column] = 0;
    for (const double *row = values; row < values + rows * width; row += width)
        for (size_t column = 0; column < width; column++) mean[column] += row[column];
    for (size_t column = 0; column < width; column++) mean[column] /= (double)rows;
    for (const double *row = values; row < values + rows * width; row += width)
        for (size_t column = 0; column < width; column++)
            variance[column] += (row[column] - mean[column]) * (row[column] - mean[column]);
    for (size_t column = 0; column < width; column++) variance[column] /= (double)rows;
}

/* The critic's targets, and advantages that are still to be weighted. With weights of 1 those are GAE's. */
KERNEL void vtrace(const Trajectories *batch, double gamma, double lambda, float *target, float *advantage) {
    double correction = 0;
    for (size_t row = batch->rows; row--;) {
        double next_value = batch->terminated[row] ? 0 : batch->next_value[row];
        double error = batch->reward[row] + gamma * next_value - batch->value[row];
        double estimate = error + (batch->last[row] ? 0 : gamma * lambda * correction);
        correction = batch->weight[row] * estimate;
        advantage[row] = (float)estimate, target[row] = (float)(batch->value[row] + correction);
    }
}
