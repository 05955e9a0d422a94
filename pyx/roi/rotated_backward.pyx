"""Rotated align's backward pass, on the scatter of sampling/.

A task owns a band of an image's rows, in some channels, and takes each box's samples that are near
it. A pixel's terms come in the order of the boxes, however the map is cut up.
"""

from libc.math cimport fabs
from libc.string cimport memset

from common.indices cimport index_at, indices_of
from common.pack cimport Steps, pack, steps_of
from common.parallel cimport SCRATCH_BYTES, allocate, refuse, run_tasks, should_stop
from roi.boxes cimport Span
from roi.job cimport BIN_BATCH
from roi.rotated_boxes cimport (
    RotatedBox, Sampler, read_rotated_boxes, rows_read, sample_bins, window_around
)
from runtime.abi cimport Array, Call, IndexArray, Integers
from sampling.band cimport Band, add_to_band, band_bytes, clear_band, store_band
from sampling.taps cimport Taps
from simd.storage cimport stored
from simd.vector cimport ceil_divide, real, whole_vectors

cdef enum:
    GROUP = 32  # channels to a task
    BAND_BYTES = 2 << 20  # A smaller band would cut more boxes, whose bins each part must read.


cdef struct Entry:  # A box, in the list of its image's.
    Span rows  # that it reads
    Py_ssize_t next  # box, or -1


cdef struct Job:
    Call* call
    const stored* dy
    stored* dx
    Steps dy_steps, dx_steps
    Py_ssize_t channels, height, width, bins
    const RotatedBox* boxes
    Entry* entries
    Py_ssize_t* first_box  # of each image, or -1
    Py_ssize_t groups, bands, band_pixels


cdef struct Adder:
    Band band
    const Job* job
    const stored* gradients  # of a batch of bins; NULL once they have been packed
    Py_ssize_t bins
    real* rows


cdef void add_points(void* taker, Taps* taps) noexcept nogil:
    cdef Adder* adder = <Adder*>taker
    cdef Py_ssize_t channels = adder.band.channels, pitch = whole_vectors(channels)
    if adder.gradients:
        pack(adder.gradients, adder.job.dy_steps, channels, adder.bins, adder.rows, pitch)
        adder.gradients = NULL
    add_to_band(adder.band, taps, adder.rows, pitch)


cdef inline bint may_reach(const Sampler* sampler, Span bins) noexcept nogil:
    """Tell whether the rectangle around a run of bins comes near the window's rows."""
    cdef const RotatedBox* box = sampler.box
    cdef Py_ssize_t across = box.across.bins, top = bins.start // across, left = 0, right = across
    cdef Py_ssize_t bottom = ceil_divide(bins.stop, across)
    if bottom - top == 1:
        left, right = bins.start - top * across, bins.stop - top * across
    # What half a bin adds to y, along each side.
    cdef double u = box.across.start * box.sine / across
    cdef double v = -box.down.start * box.cosine / box.down.bins
    cdef double middle = box.y + (left + right - across) * u + (top + bottom - box.down.bins) * v
    cdef double reach = (right - left) * fabs(u) + (bottom - top) * fabs(v) + 1
    return sampler.window.y.low - reach <= middle <= sampler.window.y.high + reach


cdef void fill_band(const Job* job, Band band, Py_ssize_t image, Py_ssize_t channel) noexcept nogil:
    cdef real[BIN_BATCH * GROUP] rows
    cdef Taps taps
    cdef Py_ssize_t top = band.first // job.width, first, box = job.first_box[image]
    cdef Py_ssize_t bottom = ceil_divide(band.first + band.pixels, job.width)
    cdef Adder adder = Adder(band, job, NULL, 0, &rows[0])
    cdef Sampler sampler
    sampler.call, sampler.taps = job.call, &taps
    sampler.window = window_around(top, 0, bottom - top, job.width)
    sampler.height, sampler.width, sampler.row_pixels = job.height, job.width, job.width
    sampler.take, sampler.taker = add_points, &adder
    cdef const stored* dy = job.dy + channel * job.dy_steps.channel
    while box >= 0:
        if job.entries[box].rows.start < bottom and job.entries[box].rows.stop > top:
            sampler.box = &job.boxes[box]
            for first from 0 <= first < job.bins by BIN_BATCH:
                adder.bins = min(job.bins - first, <Py_ssize_t>BIN_BATCH)
                if not may_reach(&sampler, Span(first, first + adder.bins)):
                    continue
                if should_stop(job.call):
                    return
                adder.gradients = dy + box * job.channels * job.bins + first * job.dy_steps.pixel
                sample_bins(&sampler, Span(first, first + adder.bins))
        box = job.entries[box].next


cdef void band_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a band of a group of channels of an image."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t pixels = job.height * job.width, item, image, channel
    cdef Band band = Band(<double*>scratch, 0, 0, 0)
    for item in range(first, last):
        image, channel = item // job.bands // job.groups, item // job.bands % job.groups * GROUP
        band.first = item % job.bands * job.band_pixels
        band.pixels = min(pixels - band.first, job.band_pixels)
        band.channels = min(job.channels - channel, <Py_ssize_t>GROUP)
        clear_band(band)
        fill_band(job, band, image, channel)
        store_band(
            band, job.dx + image * job.channels * pixels + channel * job.dx_steps.channel,
            job.dx_steps,
        )


cdef bint link_boxes(
    Job* job, Py_ssize_t count, Py_ssize_t images, IndexArray batch_indices
) noexcept nogil:
    """Make each image's list of boxes. Returns False if the call has stopped."""
    cdef Py_ssize_t[2] sizes = [job.height, job.width]
    cdef Py_ssize_t box, image
    job.entries = <Entry*>allocate(
        job.call, <double>count * sizeof(Entry) + <double>images * sizeof(Py_ssize_t)
    )
    if job.entries == NULL:
        return False
    job.first_box = <Py_ssize_t*>(job.entries + count)
    memset(job.first_box, -1, images * sizeof(Py_ssize_t))
    for box in reversed(range(count)):
        image = index_at(indices_of(batch_indices), box) if batch_indices.data else 0
        if not 0 <= image < images:
            refuse(job.call, "a box was changed during the call")
            return False
        job.entries[box].rows = rows_read(&job.boxes[box], sizes)
        job.entries[box].next = job.first_box[image]
        job.first_box[image] = box
    return True


cdef public void roi_align_rotated_backward(
    Call* call,
    Array dy,  # in: the result's gradient, which is not empty
    Array dx,  # out: the map's, which is not empty
    const double* boxes,  # in: (K, 5); not shared
    double scale,
    IndexArray batch_indices,  # in: (K,), or None for one image
    Integers ratios,  # samples per bin on each axis, 0 for adaptive
    bint channels_last,
    int threads,
) noexcept nogil:
    """Share `dy` out over the pixels of each bin's samples."""
    cdef const Py_ssize_t* sizes = dx.shape + (1 if channels_last else 2)
    cdef const Py_ssize_t* bins = dy.shape + (1 if channels_last else 2)
    cdef Py_ssize_t images = dx.shape[0], count = dy.shape[0], pixels = sizes[0] * sizes[1]
    cdef Job job
    job.call, job.dy, job.dx = call, <const stored*>dy.data, <stored*>dx.data
    job.height, job.width, job.bins = sizes[0], sizes[1], bins[0] * bins[1]
    job.channels = dx.shape[3 if channels_last else 1]
    job.dy_steps = steps_of(job.channels, job.bins, channels_last)
    job.dx_steps = steps_of(job.channels, pixels, channels_last)
    job.boxes = read_rotated_boxes(call, boxes, count, scale, sizes, bins, ratios)
    if not (job.boxes and link_boxes(&job, count, images, batch_indices)):
        return
    cdef Py_ssize_t channels = min(job.channels, <Py_ssize_t>GROUP)
    job.groups = ceil_divide(job.channels, GROUP)
    job.band_pixels = min(
        <Py_ssize_t>(<double>BAND_BYTES / band_bytes(0, channels)),
        ceil_divide(pixels, ceil_divide(threads, images * job.groups)),
    )
    job.bands = ceil_divide(pixels, job.band_pixels)
    cdef double scratch = band_bytes(job.band_pixels, channels)
    cdef double spare = max(<double>(dx.size + dy.size) * sizeof(stored), SCRATCH_BYTES // 2)
    threads = <int>min(threads, spare / scratch)
    run_tasks(call, band_task, &job, images * job.groups * job.bands, threads, scratch)
