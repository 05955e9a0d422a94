"""Choosing tiles and shares of the channels that keep all threads busy. No bit depends on them."""

from convolution.filters cimport panel_count
from convolution.geometry cimport product_of
from convolution.job cimport BLOCK, Job, share_count, size_tasks
from convolution.tiling cimport cut_tiles
from simd.vector cimport ceil_divide, real

cdef enum:
    MOST_CHANNELS = 256  # That one task makes.
    OWN_PANELS_BYTES = 256 << 10  # What a task packs for itself should stay in the L2 cache.
    MANY_ITEMS = 16  # For each thread: enough that an odd one does not show.
    # Reading a panel takes about as long as multiplying this many rows by it, or by packing it.
    READING_ROWS = 4
    PACKING_ROWS = 24


cdef inline double time_for(const Job* job, double pixels, double items) noexcept nogil:
    """Estimate it, in rows times panels, for a thread that has so many items.

    Reading a row takes almost as long as one panel does.
    """
    cdef double rows = pixels / (BLOCK * BLOCK if job.winograd else 1)
    cdef double panel = rows + (READING_ROWS if job.packed or job.transformed else PACKING_ROWS)
    return items * (job.panels * panel + 0.7 * rows)


cdef void try_tiles(Job* job, int threads, Job* best, double* least) noexcept nogil:
    """Try smaller and smaller tiles, for as long as they could take less than the `least` time."""
    cdef Py_ssize_t unit = BLOCK if job.winograd else 1, shares = share_count(job), pixels, items
    cdef double mean, time
    while True:
        pixels, items = product_of(job.extents), job.tiles * shares
        mean = <double>job.result.sizes[0] * job.result.sizes[1] / job.tiles * (
            ceil_divide(job.result.sizes[2], unit) * ceil_divide(job.result.sizes[3], unit)
        ) * unit * unit
        if time_for(job, mean, <double>items / threads) >= least[0]:
            return
        # Threads do not keep in step, so the last one finishes some part of an item late.
        time = time_for(job, mean, ceil_divide(items, threads) + 0.15)
        if shares % threads:  # Some thread may then miss the short tiles.
            time += time_for(job, pixels, 1) - time_for(job, mean, 1)
        if time < least[0]:
            best[0], least[0] = job[0], time
        if pixels == unit * unit or items >= MANY_ITEMS * threads:
            return
        job.tiles = cut_tiles(&job.result, pixels * 7 // 8, unit, job.extents)


cdef void share_out(Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t depth = job.filters.depth, panels = MOST_CHANNELS // job.filters.width
    cdef Py_ssize_t panel_bytes = product_of(job.section) * depth * job.filters.width * sizeof(real)
    if not (job.winograd or job.packed):
        panels = max(min(panels, OWN_PANELS_BYTES // panel_bytes), 1)
    cdef Py_ssize_t count = panel_count(&job.filters), shares = ceil_divide(count, panels)
    size_tasks(job, ceil_divide(count, shares), depth)
    if threads == 1 or job.tiles * share_count(job) >= MANY_ITEMS * threads:
        return
    cdef Job trial = job[0]
    cdef double least = 1e300
    while True:
        try_tiles(&trial, threads, job, &least)
        if trial.panels == 1 or shares >= 4 * threads:
            return
        shares = max(ceil_divide(count, trial.panels - 1), shares + shares // 4)
        size_tasks(&trial, ceil_divide(count, shares), depth)
