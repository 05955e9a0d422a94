/* The inner loops of depthwise.pyx. They are in C because only a pragma unrolls them early enough
 * for the compiler to keep the sums off the stack. */
#ifndef OPDECK_CONVOLUTION_DEPTHWISE_STRIP_H
#define OPDECK_CONVOLUTION_DEPTHWISE_STRIP_H

#include "common/activations.h"
#include "simd/storage.h"

/* The sums of a strip of pixels, and a row of the widest kernel, fill 16 registers. */
enum { STRIP_PIXELS = 7, WIDEST_ROW = 7 };

#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

/* Adds one row of taps to a strip, for the vector of channels from `channel` on. Callers pass
 * `width` and `stride` as constants. */
PRIMITIVE void add_row_of_taps(vec *sums, const stored *const *pixels, ptrdiff_t channel,
                               const real *taps, ptrdiff_t tap_pitch, int width, int stride) {
    vec weights[WIDEST_ROW];
    EACH(tap, width) weights[tap] = load_reals(taps + tap * tap_pitch);
    EACH(i, (STRIP_PIXELS - 1) * stride + width) {
        const vec pixel = load(pixels[i] + channel);
        EACH(n, STRIP_PIXELS) if (0 <= i - n * stride && i - n * stride < width) {
            sums[n] = multiply_add(pixel, weights[i - n * stride], sums[n]);
        }
    }
}

PRIMITIVE void fill_strip(vec *sums, vec value) { EACH(n, STRIP_PIXELS) sums[n] = value; }

PRIMITIVE void copy_strip(vec *to, const vec *from) { EACH(n, STRIP_PIXELS) to[n] = from[n]; }

/* Callers pass `activation` as a constant. */
PRIMITIVE void store_strip(stored *result, ptrdiff_t pitch, const vec *sums, int activation) {
    EACH(n, STRIP_PIXELS) store(result + n * pitch, activate(activation, sums[n]));
}

#undef EACH

#endif
