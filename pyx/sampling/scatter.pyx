"""Cutting maps' gradients into bands, and leading each band's points to it.

A first pass notes the span of pixels that each block of points reaches. A task then owns a band,
and goes through the blocks whose spans meet it. Smooth grids so get bands that fit the L2 cache,
and scattered points get a few large ones, since each band has to locate them all again.
"""

from common.parallel cimport SCRATCH_BYTES, allocate, run_tasks, should_stop
from runtime.abi cimport Call
from sampling.band cimport Band, add_to_band, band_bytes, clear_band, store_band, sums_pitch
from sampling.taps cimport BLOCK, Taps
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    BAND_BYTES = 256 << 10  # half the L2 cache
    MOST_BANDS = 256  # that the cache's size alone cuts a map into, since each reads every span
    LOCATING_COST = 8  # Locating a point takes about as long as adding this many of its channels.
    BLOCKS_BETWEEN_STOPS = 1024


cdef struct Job:
    Call* call
    const Scatter* scatter
    Span* spans  # may be NULL where a band is a whole map
    Py_ssize_t groups, bands, band_pixels


cdef void span_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Taps* taps = <Taps*>scratch
    cdef Py_ssize_t block
    for block in range(first, last):
        job.scatter.locate_block(job.scatter.job, block, taps)
        job.spans[block] = span_of(taps)


cdef inline bint meets(Span span, Band band) noexcept nogil:
    return span.low < band.first + band.pixels and span.high >= band.first


cdef void band_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a band of a group of channels of a map."""
    cdef const Job* job = <const Job*>shared
    cdef const Scatter* scatter = job.scatter
    cdef real[BLOCK * GROUP + LANES] rows
    cdef Taps taps
    cdef Destination destination
    cdef Py_ssize_t item, block, channel, pitch
    cdef Band band = Band(
        <double*>scratch, 0, job.band_pixels, min(scatter.channels, <Py_ssize_t>GROUP)
    )
    clear_band(band)
    for item in range(first, last):
        destination = scatter.destination(scatter.job, item // (job.bands * job.groups))
        channel = item % job.groups * GROUP
        band.first = item // job.groups % job.bands * job.band_pixels
        band.pixels = min(scatter.pixels - band.first, job.band_pixels)
        band.channels = min(scatter.channels - channel, <Py_ssize_t>GROUP)
        # Rows of more than a vector are packed in whole vectors, which must not overlap.
        pitch = whole_vectors(band.channels) if band.channels > LANES else sums_pitch(band.channels)
        for block in range(destination.first_block, destination.last_block):
            if block % BLOCKS_BETWEEN_STOPS == BLOCKS_BETWEEN_STOPS - 1 and should_stop(job.call):
                return
            if not job.spans or meets(job.spans[block], band):
                scatter.locate_block(scatter.job, block, &taps)
                scatter.fetch_rows(scatter.job, block, &taps, channel, band.channels, rows, pitch)
                add_to_band(band, &taps, rows, pitch)
        store_band(band, destination.gradient + channel * scatter.steps.channel, scatter.steps)


cdef double pixels_worth_a_band(const Job* job, Py_ssize_t channels) noexcept nogil:
    """Return the size of band below which locating points again would outweigh the other work."""
    cdef const Scatter* scatter = job.scatter
    cdef double spanned = 0, work = <double>scatter.blocks * BLOCK + scatter.maps * scatter.pixels
    cdef Py_ssize_t block
    for block in range(scatter.blocks):
        spanned += max(<double>job.spans[block].high - job.spans[block].low, 0)
    return spanned * BLOCK * (LOCATING_COST + channels / 4.0) * 2 / (work * channels)


cdef void scatter_by_spans(
    Call* call, const Scatter* scatter, Span* spans, int threads
) noexcept nogil:
    cdef Job job = Job(call, scatter, spans, ceil_divide(scatter.channels, GROUP), 1, 0)
    cdef Py_ssize_t channels = min(scatter.channels, <Py_ssize_t>GROUP)
    cdef Py_ssize_t slices = scatter.maps * job.groups
    cdef double pixel_bytes = band_bytes(0, channels), pixels = scatter.pixels
    cdef double allowance = max(
        SCRATCH_BYTES // 2, pixels * scatter.maps * scatter.channels * sizeof(stored)
    )
    cdef double largest = min(
        allowance / threads / pixel_bytes, ceil_divide(scatter.pixels, ceil_divide(threads, slices))
    )
    cdef double wanted = max(BAND_BYTES / pixel_bytes, pixels / MOST_BANDS)
    if min(wanted, largest) < pixels and scatter.blocks:
        if not spans:
            job.spans = <Span*>allocate(call, <double>scatter.blocks * sizeof(Span))
            run_tasks(call, span_task, &job, scatter.blocks, threads, sizeof(Taps))
        if should_stop(call):
            return
        wanted = max(wanted, pixels_worth_a_band(&job, sums_pitch(channels)))
    job.bands = ceil_divide(scatter.pixels, <Py_ssize_t>max(min(wanted, largest), 1))
    job.band_pixels = ceil_divide(scatter.pixels, job.bands)
    run_tasks(
        call, band_task, &job, slices * job.bands, threads, band_bytes(job.band_pixels, channels)
    )
