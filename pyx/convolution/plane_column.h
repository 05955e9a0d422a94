/* The inner loop of planes.pyx. It is in C because only a pragma unrolls so long a loop. */
#ifndef OPDECK_CONVOLUTION_PLANE_COLUMN_H
#define OPDECK_CONVOLUTION_PLANE_COLUMN_H

#include "simd/vector.h"

/* The sums of ROWS rows, and a column of the tallest kernel, fill 16 registers. */
enum { ROWS = 7, TALLEST = 7 };

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

/* Makes one vector in each of ROWS rows. Callers pass the kernel's height as a constant. */
PRIMITIVE void sum_column(const real *source, ptrdiff_t pitch, const real *taps, int height,
                          ptrdiff_t width, real bias, vec *out) {
    vec sums[ROWS], weights[TALLEST];
    EACH(row, ROWS) sums[row] = splat(bias);
    for (ptrdiff_t column = 0; column < width; column++) {
        EACH(tap, height) weights[tap] = splat(taps[tap * width + column]);
        EACH(line, ROWS + height - 1) {
            const vec pixels = load_reals(source + line * pitch + column);
            EACH(tap, height) {
                const int row = line - tap;
                if (row < 0 || row >= ROWS) continue;
                sums[row] = multiply_add(pixels, weights[tap], sums[row]);
            }
        }
    }
    EACH(row, ROWS) out[row] = sums[row];
}

#undef EACH

#endif
