# The order of boxes: by falling score, with NaN first and the two zeros equal, and then by number.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from detection.boxes cimport Floats

cdef enum:
    UNCACHED_BOXES = 1 << 17  # A row of so many outgrows the L2 cache, so a sort must prefetch.


cdef struct Rank:
    uint64_t key  # The least is the best.
    uint32_t number


cdef inline uint64_t key_of_bits(int64_t size, bint negative, int64_t infinite) noexcept nogil:
    """`size` is a float's bits without the sign."""
    if size > infinite:
        return 0
    return <uint64_t>infinite + 1 + <uint64_t>(size if negative else -size)


cdef inline uint64_t key_of_double(double score) noexcept nogil:
    cdef int64_t bits
    memcpy(&bits, &score, sizeof(bits))
    return key_of_bits(bits & 0x7fffffffffffffffLL, bits < 0, 0x7ff0000000000000LL)


cdef inline Rank rank_of(Floats scores, Py_ssize_t number) noexcept nogil:
    cdef int32_t bits
    if scores.wide:
        return Rank(key_of_double((<const double*>scores.data)[number]), number)
    memcpy(&bits, <const float*>scores.data + number, sizeof(bits))
    return Rank(key_of_bits(bits & 0x7fffffff, bits < 0, 0x7f800000), number)


cdef inline bint outranks(Rank a, Rank b) noexcept nogil:
    return (a.key < b.key) | ((a.key == b.key) & (a.number < b.number))


# Sorts `numbers` by `keys`, stably. `keys` is overwritten, and has room for 3 * count.
cdef extern void radix_sort(uint32_t* numbers, uint64_t* keys, Py_ssize_t count) noexcept nogil

# Lists in order the numbers of the best boxes: about `wanted`, or else all. Returns how many.
cdef extern Py_ssize_t list_best(
    Floats scores, Py_ssize_t count, Py_ssize_t wanted, uint32_t* numbers
) noexcept nogil
