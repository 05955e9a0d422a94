# The gradient of the maps that an op has sampled, on all threads.
#
# The op numbers its blocks of points, so that those of one map are consecutive, and answers three
# questions about them. Any thread may ask, and more than once. An op that cannot fetch its rows at
# will, because they come from a product, keeps bands of its own: see band.pxd.

from libc.stdint cimport INT32_MAX, int32_t, uint32_t

from common.pack cimport Steps
from runtime.abi cimport Call
from sampling.taps cimport OUTSIDE, Taps
from simd.storage cimport stored
from simd.vector cimport real

cdef enum:
    GROUP = 32  # The most channels that are fetched at once.


cdef struct Destination:
    stored* gradient  # of one map, which is written whole
    Py_ssize_t first_block, last_block  # Its points are in [first_block, last_block).


cdef struct Scatter:
    const void* job  # the op's, which the three functions are given
    Py_ssize_t maps, pixels, channels  # All are at least 1. `pixels` is of one map.
    Py_ssize_t blocks  # of all the maps
    Steps steps  # in a map's gradient. Neither need be that of a dense array.

    Destination (*destination)(const void* job, Py_ssize_t number) noexcept nogil

    # Fill in a block's taps, with rows below BLOCK. It may have no points.
    void (*locate_block)(const void* job, Py_ssize_t block, Taps* taps) noexcept nogil

    # Copy some channels of that block's rows of gradients to `rows`, as `pack` would.
    void (*fetch_rows)(
        const void* job, Py_ssize_t block, const Taps* taps, Py_ssize_t first_channel,
        Py_ssize_t channels, real* rows, Py_ssize_t pitch,
    ) noexcept nogil


cdef struct Span:  # The lowest and highest pixels that a block reaches. Empty if low > high.
    int32_t low, high


cdef inline Span span_of(const Taps* taps) noexcept nogil:
    cdef uint32_t low = INT32_MAX  # Without a sign, OUTSIDE is above every pixel.
    cdef int32_t high = OUTSIDE
    cdef Py_ssize_t tap, i
    for tap in range(taps.count):
        for i in range(taps.points):
            low, high = min(low, <uint32_t>taps.pixels[tap][i]), max(high, taps.pixels[tap][i])
    return Span(low, high)


# For an op that has noted each block's span in a pass of its own. `spans` may also be NULL.
cdef extern void scatter_by_spans(
    Call* call, const Scatter* scatter, Span* spans, int threads
) noexcept nogil


cdef inline void scatter_gradients(Call* call, const Scatter* scatter, int threads) noexcept nogil:
    scatter_by_spans(call, scatter, NULL, threads)
