# The primitives of vector.h. Cython is told that vectors are numbers, so that it passes +, -, *
# and / through to the C compiler, which applies them lane by lane.

from libc.stdint cimport int32_t


cdef extern from "simd/vector.h" nogil:
    enum:
        LANES
        DOUBLES  # in a register
        PIECES  # Registers of doubles that a vec converts to.

    ctypedef double real
    ctypedef long long lane
    ctypedef double vec
    ctypedef double wide
    ctypedef double doubles
    ctypedef double ivec
    ctypedef double mask

    vec splat(real value)
    ivec splat_lane(lane value)
    ivec lane_numbers()  # 0, 1, 2, ...
    vec even_lanes(vec first, vec second)  # of the two, laid end to end
    vec odd_lanes(vec first, vec second)
    vec permute(vec values, ivec source_lanes)
    void transpose(vec* rows)  # LANES of them, in place

    mask equal(vec a, vec b)
    mask at_least(vec a, vec b)
    mask is_nan(vec a)
    mask within(ivec a, ivec limit)  # 0 <= a < limit
    mask both(mask a, mask b)
    mask either(mask a, mask b)
    bint any_lane(mask a)
    vec choose(mask condition, vec yes, vec no)
    ivec choose_lane(mask condition, ivec yes, ivec no)

    vec multiply_add(vec a, vec b, vec c)  # a * b + c, fused where the processor can
    vec greater_or_second(vec a, vec b)  # `a` if it is greater, so `b` beside a NaN
    vec lesser_or_second(vec a, vec b)
    vec larger(vec best, vec next)  # NaN if either is; `best` at a tie
    wide to_wide(vec values)  # for sums too long for floats
    vec from_wide(wide values)
    real sum_of_lanes(vec a)
    real largest_lane(vec a)

    doubles piece_of(vec values, int piece)
    doubles multiply_add_doubles(doubles a, doubles b, doubles c)
    double sum_of_doubles(doubles a)

    void prefetch(size_t address)  # into the L2 cache
    void prefetch_for_writing(size_t address)

    # The *_some forms touch only the first `count` elements, and load zeros into the other lanes.
    vec load_reals(const real* source)
    vec load_reals_some(const real* source, Py_ssize_t count)
    void store_reals(real* target, vec values)
    void store_reals_some(real* target, vec values, Py_ssize_t count)
    ivec load_indices(const int32_t* source)
    void store_indices_some(int32_t* target, ivec values, Py_ssize_t count)


cdef inline mask first_lanes(Py_ssize_t count) noexcept nogil:
    return within(lane_numbers(), splat_lane(min(count, <Py_ssize_t>LANES)))


cdef inline mask repeated_lanes(Py_ssize_t length) noexcept nogil:
    """Where the last vector of a line steps back to be whole, its lanes that the one before has."""
    return first_lanes((LANES - length % LANES) % LANES)


cdef inline mask displaces(vec earlier, vec best) noexcept nogil:
    """Where a value wins over the best of those after it. Searching backwards from -inf with this
    finds the first NaN, or else the first largest value, even if that is -inf."""
    return either(at_least(earlier, best), is_nan(earlier))


cdef inline Py_ssize_t ceil_divide(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """For a >= 0 and b > 0."""
    return (a + b - 1) // b


cdef inline Py_ssize_t whole_vectors(Py_ssize_t count) noexcept nogil:
    """Round up to a multiple of LANES."""
    return ceil_divide(count, LANES) * LANES
