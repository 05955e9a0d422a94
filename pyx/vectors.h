/* Vector and half-precision primitives: all that the kernels know of the processor and the dtype.
 *
 * Each family is compiled once per instruction set and per OPDECK_BITS (16, 32 or 64):
 *   stored   an array element          vec    LANES reals, one register
 *   real     what arithmetic runs in   ivec   LANES integers of type `lane`, as wide as reals
 *   wide     LANES doubles             mask   LANES truth values
 * No pointer needs more than its element's alignment. vectors.pxd says what each function does.
 */
#ifndef OPDECK_VECTORS_H
#define OPDECK_VECTORS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PRIMITIVE static inline __attribute__((always_inline, unused))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
#else
#define VECTOR_BYTES 16
#endif
#if VECTOR_BYTES > 16
#include <immintrin.h>
#endif

#if OPDECK_BITS == 64
typedef double real;
typedef int64_t lane;
#define LANES (VECTOR_BYTES / 8)
#define OF_REALS(name) X86(name##_pd)
#define OF_LANES(name) X86(name##_epi64)
#define COMPARE_REALS _mm512_cmp_pd_mask
#define COMPARE_LANES _mm512_cmplt_epu64_mask
#else
typedef float real;
typedef int32_t lane;
#define LANES (VECTOR_BYTES / 4)
#define OF_REALS(name) X86(name##_ps)
#define OF_LANES(name) X86(name##_epi32)
#define COMPARE_REALS _mm512_cmp_ps_mask
#define COMPARE_LANES _mm512_cmplt_epu32_mask
#endif

#if OPDECK_BITS == 16
typedef uint16_t stored;
#else
typedef real stored;
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef double wide __attribute__((vector_size(LANES * 8)));
typedef stored packed __attribute__((vector_size(LANES * sizeof(stored))));
typedef int32_t indices32 __attribute__((vector_size(LANES * 4)));

/* Lanes and their rearrangements. EACH_LANE lists f(i, s) for every lane i. */

#define TWO(f, i, s) f(i, s), f(i + 1, s)
#define FOUR(f, i, s) TWO(f, i, s), TWO(f, i + 2, s)
#define EIGHT(f, i, s) FOUR(f, i, s), FOUR(f, i + 4, s)
#if LANES == 16
#define EACH_LANE(f, s) EIGHT(f, 0, s), EIGHT(f, 8, s)
#elif LANES == 8
#define EACH_LANE(f, s) EIGHT(f, 0, s)
#elif LANES == 4
#define EACH_LANE(f, s) FOUR(f, 0, s)
#else
#define EACH_LANE(f, s) TWO(f, 0, s)
#endif
/* Runs step(s) for each power of two below LANES. */
#define EACH_DISTANCE(step) \
    if (LANES > 8) { step(8 % LANES); } \
    if (LANES > 4) { step(4 % LANES); } \
    if (LANES > 2) { step(2 % LANES); } \
    step(1)

#ifdef __clang__
#define SHUFFLE(a, b, f, s) __builtin_shufflevector(a, b, EACH_LANE(f, s))
#else
#define SHUFFLE(a, b, f, s) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, s)})
#endif
#define SAME(i, s) (s)
#define TIMES(i, s) ((i) * (s))
#define ODD(i, s) (2 * (i) + 1)
#define PARTNER(i, s) ((i) ^ (s))
#define LOW_BLOCKS(i, s) ((i) & (s) ? (i) - (s) + LANES : (i))
#define HIGH_BLOCKS(i, s) ((i) & (s) ? (i) + LANES : (i) + (s))

PRIMITIVE vec splat(real value) { return (vec){EACH_LANE(SAME, value)}; }
PRIMITIVE ivec splat_lane(lane value) { return (ivec){EACH_LANE(SAME, value)}; }
PRIMITIVE ivec lane_numbers(void) { return (ivec){EACH_LANE(TIMES, 1)}; }
PRIMITIVE vec even_lanes(vec first, vec second) { return SHUFFLE(first, second, TIMES, 2); }
PRIMITIVE vec odd_lanes(vec first, vec second) { return SHUFFLE(first, second, ODD, 0); }

PRIMITIVE vec permute(vec values, ivec from) {
#ifdef __clang__
    vec result = values;
    for (int i = 0; i < LANES; i++) result[i] = values[from[i] & (LANES - 1)];
    return result;
#else
    return __builtin_shuffle(values, from);
#endif
}

PRIMITIVE void transpose(vec *rows) {
#define EXCHANGE_BLOCKS(s) \
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) if (!(i & (s))) { \
        vec upper = rows[i], lower = rows[i + (s)]; \
        rows[i] = SHUFFLE(upper, lower, LOW_BLOCKS, s); \
        rows[i + (s)] = SHUFFLE(upper, lower, HIGH_BLOCKS, s); \
    }
    EACH_DISTANCE(EXCHANGE_BLOCKS)
}

/* Comparisons and choices */

#if VECTOR_BYTES == 64
typedef __mmask16 mask;
PRIMITIVE mask equal(vec a, vec b) { return COMPARE_REALS(a, b, _CMP_EQ_OQ); }
PRIMITIVE mask at_least(vec a, vec b) { return COMPARE_REALS(a, b, _CMP_GE_OQ); }
PRIMITIVE mask is_nan(vec a) { return COMPARE_REALS(a, a, _CMP_UNORD_Q); }
PRIMITIVE mask within(ivec a, ivec limit) { return COMPARE_LANES((__m512i)a, (__m512i)limit); }
PRIMITIVE mask both(mask a, mask b) { return _kand_mask16(a, b); }
PRIMITIVE mask either(mask a, mask b) { return _kor_mask16(a, b); }
PRIMITIVE int any_lane(mask a) { return a != 0; }
PRIMITIVE vec choose(mask m, vec yes, vec no) { return OF_REALS(mask_blend)(m, no, yes); }
PRIMITIVE ivec choose_lane(mask m, ivec yes, ivec no) {
    return (ivec)OF_LANES(mask_blend)(m, (__m512i)no, (__m512i)yes);
}
#else
typedef ivec mask;
PRIMITIVE mask equal(vec a, vec b) { return (mask)(a == b); }
PRIMITIVE mask at_least(vec a, vec b) { return (mask)(a >= b); }
PRIMITIVE mask is_nan(vec a) { return (mask)(a != a); }
PRIMITIVE mask within(ivec a, ivec limit) { return (mask)((a >= 0) & (a < limit)); }
PRIMITIVE mask both(mask a, mask b) { return a & b; }
PRIMITIVE mask either(mask a, mask b) { return a | b; }
PRIMITIVE int any_lane(mask a) {
#if VECTOR_BYTES == 32
    return _mm256_movemask_epi8((__m256i)a) != 0;
#else
#define OR_PARTNER(s) a |= SHUFFLE(a, a, PARTNER, s);
    EACH_DISTANCE(OR_PARTNER)
    return a[0] != 0;
#endif
}
PRIMITIVE ivec choose_lane(mask m, ivec yes, ivec no) { return (m & yes) | (~m & no); }
PRIMITIVE vec choose(mask m, vec yes, vec no) { return (vec)choose_lane(m, (ivec)yes, (ivec)no); }
#endif

/* Arithmetic. Builds turn contraction off, so these are the only fused operations. */

PRIMITIVE vec multiply_add(vec a, vec b, vec c) {
#if VECTOR_BYTES > 16
    return OF_REALS(fmadd)(a, b, c);
#else
    return a * b + c;
#endif
}

PRIMITIVE vec greater_or_second(vec a, vec b) {
#if VECTOR_BYTES > 16
    return OF_REALS(max)(a, b);
#else
    return choose((mask)(a > b), a, b);
#endif
}

PRIMITIVE vec larger(vec best, vec next) {
#if VECTOR_BYTES > 16
    return choose(is_nan(next), next, OF_REALS(max)(next, best));
#else
    return choose(either(at_least(best, next), is_nan(best)), best, next);
#endif
}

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

/* Between stored and real */

#if OPDECK_BITS != 16
PRIMITIVE vec widen(packed values) { return values; }
PRIMITIVE packed narrow(vec values) { return values; }
#elif VECTOR_BYTES > 16
#if VECTOR_BYTES == 64
typedef __m256i native_halves;
#else
typedef __m128i native_halves;
#endif
PRIMITIVE vec widen(packed values) { return X86(cvtph_ps)((native_halves)values); }
PRIMITIVE packed narrow(vec values) {
    return (packed)X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
}
#else
typedef uint32_t bits __attribute__((vector_size(VECTOR_BYTES)));
#define EXPONENT_GAP ((127 - 15) << 23) /* between the two formats' biases */

PRIMITIVE vec widen(packed values) {
    ivec halves = __builtin_convertvector(values, ivec), size = halves & 0x7fff;
    ivec normal = (size << 13) + EXPONENT_GAP + ((size >= 0x7c00) & EXPONENT_GAP);
    ivec subnormal = (ivec)(__builtin_convertvector(size, vec) * 0x1p-24f);
    return (vec)(choose_lane(size < 0x400, subnormal, normal) | (ivec)((bits)halves >> 15 << 31));
}

PRIMITIVE packed narrow(vec values) {
    ivec size = (ivec)values & 0x7fffffff;
    /* Adding just under half a last place, and one more if odd, rounds to nearest even. */
    ivec normal = (size - EXPONENT_GAP + 0xfff + (size >> 13 & 1)) >> 13;
    /* The last place of 0.5f is that of a subnormal half, so the addition does the rounding. */
    ivec subnormal = (ivec)((vec)size + 0.5f) - (ivec)splat(0.5f);
    ivec result = choose_lane((vec)size < 0x1p-14f, subnormal, normal);
    result = choose_lane((vec)size >= 0x1p16f, splat_lane(0x7c00), result);
    result = choose_lane(is_nan(values), splat_lane(0x7e00), result);
    return __builtin_convertvector(result | ((ivec)values >> 16 & 0x8000), packed);
}
#endif

PRIMITIVE real to_real(stored value) { return widen((packed){value})[0]; }
PRIMITIVE stored to_stored(real value) { return narrow((vec){value})[0]; }

/* Memory */

/* An integer, because the address need not lie in any array. */
PRIMITIVE void prefetch(size_t address) { __builtin_prefetch((const void *)address, 0, 2); }

#if VECTOR_BYTES == 64
#define FIRST_BYTES(count) _bzhi_u64(~0ull, count)
PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count) {
    __m512i bytes = _mm512_maskz_loadu_epi8(FIRST_BYTES(count), from);
    memcpy(to, &bytes, size);
}
PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count) {
    __m512i bytes = _mm512_setzero_si512();
    memcpy(&bytes, from, size);
    _mm512_mask_storeu_epi8(to, FIRST_BYTES(count), bytes);
}
#elif VECTOR_BYTES == 32 && OPDECK_BITS != 16
#define FIRST_BYTES(count) \
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28))
PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count) {
    __m256i words = _mm256_maskload_epi32((const int *)from, FIRST_BYTES(count));
    memcpy(to, &words, size);
}
PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count) {
    __m256i words = _mm256_setzero_si256();
    memcpy(&words, from, size);
    _mm256_maskstore_epi32((int *)to, FIRST_BYTES(count), words);
}
#else
PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count) {
    memset(to, 0, size);
    memcpy(to, from, count);
}
PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count) {
    memcpy(to, from, count < size ? count : size);
}
#endif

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
        read_part(&values, sizeof values, from, count * sizeof *from); \
        return from_held(values); \
    } \
    PRIMITIVE void store(element *to, type values) { \
        typedef held loose __attribute__((aligned(sizeof(element)))); \
        *(loose *)to = to_held(values); \
    } \
    PRIMITIVE void store##_some(element *to, type values, ptrdiff_t count) { \
        if (count >= LANES) { store(to, values); return; } \
        held kept = to_held(values); \
        write_part(to, &kept, sizeof kept, count * sizeof *to); \
    }

#define TO_IVEC(values) __builtin_convertvector(values, ivec)
#define TO_INDICES32(values) __builtin_convertvector(values, indices32)
ACCESSORS(load, store, stored, packed, vec, widen, narrow)
ACCESSORS(load_reals, store_reals, real, vec, vec, , )
ACCESSORS(load_indices, store_indices, int32_t, indices32, ivec, TO_IVEC, TO_INDICES32)

#endif
