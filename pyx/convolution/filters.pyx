"""Packing the weights into the GEMM's panels, and unpacking their gradient."""

from common.pack cimport Steps, pack, unpack
from simd.storage cimport load, stored
from simd.vector cimport LANES, prefetch, real, store_reals, transpose, vec

cdef enum:
    BYTES_AHEAD = 512  # In each filter that is being read.


cdef void pack_across_depths(
    const Filters* filters, const stored* source, Py_ssize_t count, real* packed,
    Py_ssize_t tap_pitch,
) noexcept nogil:
    """Pack LANES filters whose taps run on from depth to depth, `count` being whole vectors.

    So every square that is transposed is full, however many taps there are.
    """
    cdef Py_ssize_t step = filters.column_step, taps = filters.taps, tap = 0, at
    cdef Py_ssize_t to_next_depth = filters.width - taps * tap_pitch
    cdef vec[LANES] square
    cdef int i
    for at from 0 <= at < count * taps by LANES:
        for i in range(LANES):
            prefetch(<size_t>(source + i * step + at) + BYTES_AHEAD)
            square[i] = load(source + i * step + at)
        transpose(square)
        for i in range(LANES):
            store_reals(packed, square[i])
            packed, tap = packed + tap_pitch, tap + 1
            if tap == taps:
                packed, tap = packed + to_next_depth, 0


cdef void copy_filters(
    const Filters* filters, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t count, real* packed,
    Py_ssize_t tap_pitch, bint to_packed,
) noexcept nogil:
    """Copy `count` depths of a panel from `first` on. `packed` is the first one's first tap."""
    cdef stored* start = filters.data + (
        panel // panel_count(filters) * filters.group_step + first * filters.depth_step
        + panel % panel_count(filters) * filters.width * filters.column_step
    )
    # A run goes along whichever of the taps and the depth is contiguous.
    cdef bint by_taps = filters.tap_step == 1 and (
        filters.taps > 1 or min(filters.column_step, filters.depth_step) > 1
    )
    cdef Steps steps = Steps(filters.column_step, 1 if by_taps else filters.depth_step)
    cdef Py_ssize_t columns = panel_columns(filters, panel), column, _
    cdef Py_ssize_t length = filters.taps if by_taps else count
    cdef Py_ssize_t pitch = tap_pitch if by_taps else filters.width
    cdef size_t ahead = count * filters.depth_step * sizeof(stored)
    if to_packed and by_taps and filters.depth_step == filters.taps and (
        count % LANES == columns % LANES == 0
    ):
        for column from 0 <= column < columns by LANES:
            pack_across_depths(
                filters, start + column * filters.column_step, count, packed + column, tap_pitch
            )
        return
    for _ in range(count if by_taps else filters.taps):
        # Runs are too short and far apart for the processor to see the next depths coming.
        for column in range(columns if steps.channel > 1 else 0):
            prefetch(<size_t>(start + column * steps.channel) + ahead)
        if to_packed:
            pack(start, steps, columns, length, packed, pitch)
        else:
            unpack(packed, pitch, columns, length, start, steps)
        start += filters.depth_step if by_taps else filters.tap_step
        packed += filters.width if by_taps else tap_pitch
