/* What the detection kernels need of a vector of doubles, beyond simd/vector.h. */
#ifndef OPDECK_DETECTION_LANES_H
#define OPDECK_DETECTION_LANES_H

#include "simd/vector.h"

/* Bit k is set where lane k is. */
PRIMITIVE unsigned set_lanes(mask lanes) {
#if defined(__AVX512F__)
    return lanes;
#elif defined(__AVX2__)
    return _mm256_movemask_pd((__m256d)lanes);
#else
    return (lanes[0] & 1) | (lanes[1] & 2);
#endif
}

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
#define FROM_FLOATS(values) __builtin_convertvector(values, vec)
#define TO_FLOATS(values) __builtin_convertvector(values, floats)
ACCESSORS(load_floats, store_floats, float, floats, vec, FROM_FLOATS, TO_FLOATS)

/* Lane k reads column `column` of row rows[k]. */
#define AT_ROW(k, column) values[rows[k] * columns + column]
PRIMITIVE vec column_of_floats(const float *values, const ptrdiff_t *rows, int columns,
                               int column) {
    return FROM_FLOATS(((floats){EACH_LANE(AT_ROW, column)}));
}
PRIMITIVE vec column_of_doubles(const double *values, const ptrdiff_t *rows, int columns,
                                int column) {
    return (vec){EACH_LANE(AT_ROW, column)};
}

#endif
