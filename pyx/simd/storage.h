/* Each dtype's loads and stores: all that the kernels know of it. An array's element is `stored`,
 * and becomes a real as it is loaded. storage.pxd says what each function does.
 *
 * The build defines OPDECK_STORED and OPDECK_<DTYPE> from the table in registry/core/dtypes.py.
 */
#ifndef OPDECK_SIMD_STORAGE_H
#define OPDECK_SIMD_STORAGE_H

#include "vector.h"

#ifndef OPDECK_STORED
/* This file serves every dtype with the same arithmetic, so it can only pass pointers on. */
typedef struct stored stored;
#else
typedef OPDECK_STORED stored;
typedef stored packed __attribute__((vector_size(LANES * sizeof(stored))));

#if defined(OPDECK_FLOAT32) || defined(OPDECK_FLOAT64)
PRIMITIVE vec widen(packed values) { return values; }
PRIMITIVE packed narrow(vec values) { return values; }

#elif defined(OPDECK_FLOAT16)
PRIMITIVE vec widen(packed values) { return from_float16(values); }
PRIMITIVE packed narrow(vec values) { return to_float16(values); }

#elif defined(OPDECK_BFLOAT16) /* The upper half of a float. */
PRIMITIVE vec widen(packed values) { return (vec)(extend_halves(values) << 16); }

PRIMITIVE packed narrow(vec values) {
    /* Adding just under half a last place, and one more if odd, rounds to nearest even. That could
     * carry a NaN into an infinity or a zero, so a NaN is made quiet and cut short instead. */
    uvec bits = (uvec)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return truncate_lanes((uvec)choose(is_nan(values), (vec)(bits | 1 << 22), (vec)rounded) >> 16);
}

#else
#error "a dtype in registry/core/dtypes.py has no widen and narrow here"
#endif

enum { STORES_REALS = sizeof(stored) == sizeof(real) };

PRIMITIVE real to_real(stored value) { return widen((packed){value})[0]; }
PRIMITIVE stored to_stored(real value) { return narrow((vec){value})[0]; }
ACCESSORS(load, store, stored, packed, vec, widen, narrow)
#endif

#endif
