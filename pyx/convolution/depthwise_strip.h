/* The inner loop of depthwise.pyx. It is in C because only a pragma unrolls so long a loop. */
#ifndef OPDECK_CONVOLUTION_DEPTHWISE_STRIP_H
#define OPDECK_CONVOLUTION_DEPTHWISE_STRIP_H

#include "simd/storage.h"

/* The sums of a strip of pixels, and a row of the widest kernel, fill 16 registers. */
enum { STRIP_PIXELS = 7, WIDEST_ROW = 7 };

#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

/* Adds one row of taps to a strip, for one vector of channels. Pixel i of the source is at
 * `start + i * pitch` if bit i of `inside` is set, and is otherwise padding. Callers pass `width`
 * and `stride` as constants. */
PRIMITIVE void add_row_of_taps(vec *sums, const stored *source, ptrdiff_t start, ptrdiff_t pitch,
                               unsigned inside, const real *taps, ptrdiff_t tap_pitch, int width,
                               int stride) {
    vec weights[WIDEST_ROW];
    EACH(tap, width) weights[tap] = load_reals(taps + tap * tap_pitch);
    EACH(i, (STRIP_PIXELS - 1) * stride + width) {
        vec pixel = __builtin_expect(inside >> i & 1, 1) ? load(source + start) : splat(0);
        start += pitch;
        EACH(n, STRIP_PIXELS) if (0 <= i - n * stride && i - n * stride < width) {
            sums[n] = multiply_add(pixel, weights[i - n * stride], sums[n]);
        }
    }
}

PRIMITIVE void fill_strip(vec *sums, vec value) { EACH(n, STRIP_PIXELS) sums[n] = value; }

PRIMITIVE void copy_strip(vec *to, const vec *from) { EACH(n, STRIP_PIXELS) to[n] = from[n]; }

#undef EACH

#endif
