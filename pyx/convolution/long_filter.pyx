"""A single long filter, as in signal processing.

It would fill one lane of the GEMM's vectors, so here the lanes are neighbouring pixels instead.
"""

# dtypes: arithmetic

from common.parallel cimport should_stop
from convolution.geometry cimport Slice, product_of
from convolution.job cimport STRIP, STRIP_VECTORS, Grids, Job, Share, Workspace, grids_of
from convolution.tiling cimport list_offsets, pack_source
from gemm.operands cimport KC, Segment
from simd.vector cimport LANES, load_reals, multiply_add, real, splat, store_reals, vec


cdef inline void add_taps(
    const real* source, const real* taps, Py_ssize_t tap_step, Py_ssize_t count, real* totals
) noexcept nogil:
    """Add the products of `count` neighbouring taps to a strip's totals."""
    cdef vec[STRIP_VECTORS] sums
    cdef vec weight
    cdef Py_ssize_t tap
    cdef int j
    for j in range(STRIP_VECTORS):
        sums[j] = splat(0)
    for tap in range(count):
        weight = splat(taps[tap * tap_step])
        for j in range(STRIP_VECTORS):
            sums[j] = multiply_add(weight, load_reals(source + tap + j * LANES), sums[j])
    for j in range(STRIP_VECTORS):
        store_reals(totals + j * LANES, load_reals(totals + j * LANES) + sums[j])


cdef void convolve_along_rows(
    const Job* job, const Workspace* work, const Slice* slices, const Share* share,
    const real* panel, real* result, const Py_ssize_t* result_steps, bint starts,
) noexcept nogil:
    """Make the results of some slices or, unless it `starts` them, add to them."""
    cdef Job planar = job[0]
    planar.pitch = 1
    cdef Grids grids = grids_of(&planar, slices)
    cdef Py_ssize_t pixels = grids.results[3], taps = grids.taps[3]
    cdef Py_ssize_t tap_step = grids.filter_steps[3], step = result_steps[3]
    grids.results[3] = grids.taps[3] = 1
    cdef Py_ssize_t rows = list_offsets(grids.results, grids.result_steps, 0, work.a_rows, 1)
    list_offsets(grids.results, result_steps, 0, work.c_rows, 1)
    list_offsets(grids.taps, grids.tap_steps, 0, &work.segments.a, 2)
    list_offsets(grids.taps, grids.filter_steps, grids.first_filter, &work.segments.b, 2)

    cdef real bias = job.bias[share.first_panel * job.filters.width]
    cdef real[STRIP] totals
    cdef Py_ssize_t channel, row, left, first, i
    cdef const Segment* segment
    cdef real* target
    for channel in range(share.sources):
        if product_of(grids.taps):
            pack_source(&job.source, slices, share.first_source + channel, 1, work.buffer, 1)
        for row in range(rows):
            for left from 0 <= left < pixels by STRIP:
                if should_stop(job.call):
                    return
                for i in range(STRIP):
                    totals[i] = 0
                for segment in work.segments[:product_of(grids.taps)]:
                    for first from 0 <= first < taps by KC:
                        add_taps(
                            work.buffer + work.a_rows[row] + segment.a + left + first,
                            panel + channel * job.filters.width + segment.b + first * tap_step,
                            tap_step, min(KC, taps - first), totals,
                        )
                target = result + work.c_rows[row] + left * step
                for i in range(min(STRIP, pixels - left)):
                    target[i * step] = totals[i] + (
                        bias if starts and channel == 0 else target[i * step]
                    )
