/* Vectors of reals: all that the kernels know of the processor. vector.pxd says what each function
 * does. No pointer needs more than its element's alignment.
 *
 * An instruction set has one header, which defines:
 *   VECTOR_BYTES, VECTOR_REGISTERS and HAS_FMA, and through types.h the vector types;
 *   the type `mask`, with equal, at_least, is_nan, within, both, either, any_lane, choose and
 *     choose_lane; and permute;
 *   multiply_add, greater_or_second, lesser_or_second, larger and vec_sqrt;
 *   multiply_add_doubles, greater_or_second_doubles and sum_of_doubles;
 *   where reals are floats: piece_of, from_float16, to_float16, and extend_halves with its inverse
 *     truncate_lanes, whose lanes are below 2^16; and look_up, which reads a table of eight at
 *     each lane's lowest three bits;
 *   read_part and write_part, which move the first `count` items of a vector of `size` bytes.
 *
 * Builds turn contraction off, so the two multiply_adds are the only fused operations.
 */
#ifndef OPDECK_SIMD_VECTOR_H
#define OPDECK_SIMD_VECTOR_H

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(OPDECK_NEON)
#include "neon.h"
#else
#include "generic.h"
#endif

#if OPDECK_REAL_BITS == 64
PRIMITIVE doubles piece_of(vec values, int piece) { return values; }
#endif

/* Macros, as a function would pass the two registers through memory. */
#define to_wide(values) __builtin_convertvector(values, wide)
#define from_wide(values) __builtin_convertvector(values, vec)

PRIMITIVE real sum_of_lanes(vec a) {
#define ADD_PARTNER(s) a += SHUFFLE(a, a, PARTNER, s);
    EACH_DISTANCE(ADD_PARTNER)
    return a[0];
}

PRIMITIVE real largest_lane(vec a) {
#define MAX_PARTNER(s) a = larger(a, SHUFFLE(a, a, PARTNER, s));
    EACH_DISTANCE(MAX_PARTNER)
    return a[0];
}

/* Memory */

/* An integer, because the address need not lie in any array. */
PRIMITIVE void prefetch(size_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* Also takes the line from any other core that holds it, which a store would have to wait for.
 * Compilers leave that out on x86, where processors that have AVX2 either obey or ignore it. */
PRIMITIVE void prefetch_for_writing(size_t address) {
#ifdef __AVX2__
    __asm__("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch((const void *)address, 1, 2);
#endif
}

/* Defines load and store functions for whole vectors, and for their first `count` lanes. */
#define ACCESSORS(load, store, element, held, type, from_held, to_held) \
    PRIMITIVE type load(const element *from) { \
        held values; \
        memcpy(&values, from, sizeof values); \
        return from_held(values); \
    } \
    PRIMITIVE type load##_some(const element *from, ptrdiff_t count) { \
        if (count >= LANES) return load(from); \
        held values; \
        read_part(&values, sizeof values, from, count, sizeof *from); \
        return from_held(values); \
    } \
    PRIMITIVE void store(element *to, type values) { \
        typedef held loose __attribute__((aligned(sizeof(element)))); \
        *(loose *)to = to_held(values); \
    } \
    PRIMITIVE void store##_some(element *to, type values, ptrdiff_t count) { \
        if (count >= LANES) { store(to, values); return; } \
        held kept = to_held(values); \
        write_part(to, &kept, sizeof kept, count, sizeof *to); \
    }

typedef int32_t indices32 __attribute__((vector_size(LANES * 4)));
#define TO_IVEC(values) __builtin_convertvector(values, ivec)
#define TO_INDICES32(values) __builtin_convertvector(values, indices32)
ACCESSORS(load_reals, store_reals, real, vec, vec, , )
ACCESSORS(load_indices, store_indices, int32_t, indices32, ivec, TO_IVEC, TO_INDICES32)

#endif
