# The gradient of the maps that an op has sampled, on all threads.
#
# The op numbers its blocks of points, so that those of one map are consecutive, and answers three
# questions about them. Any thread may ask, and more than once. An op that cannot fetch its rows at
# will, because they come from a product, keeps bands of its own: see band.pxd.

from common.pack cimport Steps
from runtime.abi cimport Call
from sampling.taps cimport Taps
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


cdef extern void scatter_gradients(Call* call, const Scatter* scatter, int threads) noexcept nogil
