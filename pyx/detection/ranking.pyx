"""Sorting boxes, and picking out the best of them without a sort."""

# dtypes: float64

from libc.stdint cimport UINT32_MAX, UINT64_MAX, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from detection.boxes cimport Floats, float_at
from runtime.abi cimport CACHE_LINE
from simd.vector cimport prefetch_for_writing


cdef extern from * nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t bits)
    int leading_zeros "__builtin_clzll"(uint64_t bits)

cdef enum:
    MOST_DIGIT_BITS = 11  # A line for each digit's next place stays in the L2 cache.
    STRETCH = 16  # Scores that are passed over together. Few stretches hold one of the best.
    SAMPLED_BEST = 8  # The cut is made at a sample's so-manyth best, so errs by about a third.


cdef void radix_sort(uint32_t* numbers, uint64_t* keys, Py_ssize_t count) noexcept nogil:
    """From the lowest digit up, over just the bits in which the keys differ."""
    cdef uint32_t[1 << MOST_DIGIT_BITS] places
    cdef uint64_t* next_keys = keys + count
    cdef uint32_t* next_numbers = <uint32_t*>(keys + 2 * count)
    cdef uint32_t* result = numbers
    cdef uint64_t differing = 0
    cdef uint32_t place
    cdef Py_ssize_t i
    for i in range(count):
        differing |= keys[i] ^ keys[0]
    if not differing:
        return
    cdef int low = trailing_zeros(differing), high = 64 - leading_zeros(differing), shift
    cdef int most = min(64 - leading_zeros(count), <int>MOST_DIGIT_BITS)
    cdef int passes = (high - low + most - 1) // most, bits = (high - low + passes - 1) // passes
    cdef Py_ssize_t digits = 1 << bits
    for shift from low <= shift < high by bits:
        memset(places, 0, digits * sizeof(uint32_t))
        for i in range(count):
            places[keys[i] >> shift & (digits - 1)] += 1
        place = 0
        for i in range(digits):
            places[i], place = place, place + places[i]
        for i in range(count):
            place = places[keys[i] >> shift & (digits - 1)]
            places[keys[i] >> shift & (digits - 1)] = place + 1
            next_keys[place], next_numbers[place] = keys[i], numbers[i]
            if count >= UNCACHED_BOXES:
                prefetch_for_writing(<size_t>(next_keys + place) + CACHE_LINE)
                prefetch_for_writing(<size_t>(next_numbers + place) + CACHE_LINE)
        keys, next_keys, numbers, next_numbers = next_keys, keys, next_numbers, numbers
    if numbers != result:
        memcpy(result, numbers, count * sizeof(uint32_t))


cdef inline Rank sampled_cut(Floats scores, Py_ssize_t count, Py_ssize_t step) noexcept nogil:
    """Return the rank that about `step * SAMPLED_BEST` boxes reach."""
    cdef Rank[SAMPLED_BEST] best
    cdef Rank rank
    cdef Py_ssize_t number, place
    for place in range(SAMPLED_BEST):
        best[place] = Rank(UINT64_MAX, UINT32_MAX)
    for number from step - 1 <= number < count by step:
        rank, place = rank_of(scores, number), SAMPLED_BEST - 1
        if outranks(rank, best[place]):
            while place and outranks(rank, best[place - 1]):
                best[place] = best[place - 1]
                place -= 1
            best[place] = rank
    return best[SAMPLED_BEST - 1]


cdef inline bint are_all_below(Floats scores, Py_ssize_t first, double limit) noexcept nogil:
    """Of a stretch. The compiler vectorises both loops."""
    cdef int below = 0, i
    if scores.wide:
        for i in range(STRETCH):
            below += (<const double*>scores.data)[first + i] < limit
    else:
        for i in range(STRETCH):
            below += (<const float*>scores.data)[first + i] < <float>limit
    return below == STRETCH


cdef Py_ssize_t list_best(
    Floats scores, Py_ssize_t count, Py_ssize_t wanted, uint32_t* numbers
) noexcept nogil:
    cdef Py_ssize_t first, number, listed = 0
    if 2 * wanted >= count or wanted < SAMPLED_BEST:
        for number in range(count):
            numbers[number] = number
        return count
    cdef Rank cut = sampled_cut(scores, count, wanted // SAMPLED_BEST)
    cdef double least = float_at(scores, cut.number)
    for first from 0 <= first < count by STRETCH:
        if first + STRETCH <= count and are_all_below(scores, first, least):
            continue
        for number in range(first, min(first + STRETCH, count)):
            numbers[listed] = number
            listed += not outranks(cut, rank_of(scores, number))
    return listed
