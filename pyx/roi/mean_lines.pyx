"""The weighted sums of a batch of bins, one axis at a time. The bits are those of means.pyx.

A few rows of bins are each given a line, and each column of bins is then summed from those lines.
So both passes are the same loop, in which the weights stay in registers.
"""

# dtypes: arithmetic

from roi.boxes cimport Run, Span, Tap, Taps, run_of
from roi.groups cimport accumulate_group, fill_group, store_group
from roi.job cimport HOT_BYTES, Ahead, Job, Walk
from roi.lines cimport MOST_VECTORS, Lines, lines_of, prefetch_group
from roi.ring cimport prefetch_rows
from simd.vector cimport LANES, ceil_divide, real, vec

cdef enum:
    FEW_TAPS = 4  # Up to here, the loop over taps is unrolled. Two samples read no more.


cdef struct Runs:  # Runs of reals that are summed with the same weights.
    Py_ssize_t count
    Py_ssize_t length
    Py_ssize_t source_step  # from one run to the next
    Py_ssize_t target_step


cdef inline void sum_runs(
    const real* source, Run taps, real* target, const Runs* runs, Ahead* ahead, int vectors
) noexcept nogil:
    """Write the weighted sums of the runs that lie at the taps' offsets from `source`."""
    cdef vec[MOST_VECTORS] totals
    cdef Py_ssize_t length = runs.length, i, k
    for _ in range(runs.count):
        for i from 0 <= i < length by vectors * LANES:
            prefetch_group(ahead.address, vectors)
            ahead.address += ahead.step
            fill_group(totals, 0, vectors)
            for k in range(taps.count):
                accumulate_group(
                    totals, source + taps.taps[k].low + i, taps.taps[k].low_weight, vectors
                )
            store_group(target + i, totals, vectors)
        source += runs.source_step
        target += runs.target_step


cdef inline void sum_few(
    const real* source, const Tap* taps, int count, real* target, const Runs* runs, Ahead* ahead,
    int vectors,
) noexcept nogil:
    # Copies can stay in registers. The compiler must assume that stores change the taps themselves.
    cdef Tap[FEW_TAPS] copies
    cdef int k
    for k in range(count):
        copies[k].low, copies[k].low_weight = taps[k].low, taps[k].low_weight
    sum_runs(source, Run(&copies[0], count), target, runs, ahead, vectors)


cdef inline void sum_taps(
    const real* source, Run taps, real* target, const Runs* runs, Ahead* ahead, int vectors
) noexcept nogil:
    if taps.count == 2:
        sum_few(source, taps.taps, 2, target, runs, ahead, vectors)
    elif taps.count == 3:
        sum_few(source, taps.taps, 3, target, runs, ahead, vectors)
    elif taps.count == 4:
        sum_few(source, taps.taps, 4, target, runs, ahead, vectors)
    else:
        sum_runs(source, taps, target, runs, ahead, vectors)


cdef inline void sum_bins(
    const Job* job, Walk* walk, const Lines* lines, Span rows, Ahead* ahead, int vectors
) noexcept nogil:
    """Fill the slots of some rows of bins."""
    cdef Taps columns = walk.taps[1]
    cdef Runs runs = Runs(1, lines.length, 0, 0)
    cdef Py_ssize_t i, j
    for i in range(rows.start, rows.stop):
        prefetch_rows(job, walk)
        sum_taps(
            lines.source, run_of(&walk.taps[0], i), lines.first + (i - rows.start) * lines.length,
            &runs, ahead, vectors,
        )
    cdef real* slots = walk.slots + rows.start * columns.bins * job.block
    runs = Runs(rows.stop - rows.start, lines.channels, lines.length, columns.bins * job.block)
    for j in range(columns.bins):
        sum_taps(
            lines.origin, run_of(&columns, j), slots + j * job.block, &runs, ahead, vectors
        )


cdef bint means_by_lines(const Job* job, Walk* walk, Ahead ahead) noexcept nogil:
    """Fill the slots; or return False, if lines would take more vectors than going bin by bin."""
    cdef Lines lines = lines_of(job, walk)
    cdef Py_ssize_t down = walk.taps[0].bins, across = walk.taps[1].bins
    if not 0 < lines.length <= min(walk.taps[1].starts[across] * job.block, job.line_room):
        return False
    cdef Py_ssize_t parts = ceil_divide(down * lines.length * sizeof(real), HOT_BYTES)
    cdef Py_ssize_t height = ceil_divide(down, parts), top
    cdef Span rows
    # Prefetches that come in bursts wait for each other, so both passes share them evenly.
    ahead.step = ceil_divide(
        across * ahead.step * lines.vectors * LANES, lines.length + across * lines.channels
    )
    for top from 0 <= top < down by height:
        rows = Span(top, min(top + height, down))
        if lines.vectors == MOST_VECTORS:
            sum_bins(job, walk, &lines, rows, &ahead, MOST_VECTORS)
        elif lines.vectors == 2:
            sum_bins(job, walk, &lines, rows, &ahead, 2)
        else:
            sum_bins(job, walk, &lines, rows, &ahead, 1)
    return True
