"""Storing a tile while it is still in the cache, with its residual and activation."""

from common.activations cimport NO_ACTIVATION, RELU, RELU6, activate
from convolution.geometry cimport FeatureMap, product_of
from convolution.job cimport Job, Share, Workspace
from convolution.tiling cimport Tile, copy_tile, offset_of
from simd.storage cimport STORES_REALS
from simd.vector cimport LANES, load_reals, real, store_reals, vec


cdef struct Pixels:  # A run of them, each with whole vectors of channels side by side.
    const real* sums
    Py_ssize_t sums_pitch
    const real* residual  # or NULL
    real* result  # It may be the sums.
    Py_ssize_t pitch  # of the last two
    Py_ssize_t count
    Py_ssize_t channels


cdef inline void finish_with(Pixels run, int activation) noexcept nogil:
    cdef Py_ssize_t pixel, channel
    cdef vec total
    for pixel in range(run.count):
        for channel from 0 <= channel < run.channels by LANES:
            total = load_reals(run.sums + pixel * run.sums_pitch + channel)
            if run.residual:
                total += load_reals(run.residual + pixel * run.pitch + channel)
            store_reals(run.result + pixel * run.pitch + channel, activate(activation, total))


cdef void finish(Pixels run, int activation) noexcept nogil:
    if activation == RELU:  # These are so cheap that choosing one for each vector would show.
        finish_with(run, RELU)
    elif activation == RELU6:
        finish_with(run, RELU6)
    else:
        finish_with(run, activation)


cdef void finish_into_result(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share
) noexcept nogil:
    """The result is channels-last reals, so it and the residual need no buffer."""
    cdef const FeatureMap* map = &job.result
    cdef Py_ssize_t corner = offset_of(map, tile) + share.first_result, offset, n, d, h
    cdef Pixels run = Pixels(
        work.result, job.result_pitch, NULL, NULL, map.strides[3], tile.count[3], share.results
    )
    for n in range(tile.count[0]):
        for d in range(tile.count[1]):
            for h in range(tile.count[2]):
                offset = corner + n * map.strides[0] + d * map.strides[1] + h * map.strides[2]
                run.result = <real*>map.data + offset
                run.residual = <real*>job.residual + offset if job.residual else NULL
                if job.writes_in_place:
                    run.sums, run.sums_pitch = run.result, run.pitch
                finish(run, job.activation)
                run.sums += run.count * run.sums_pitch


cdef void finish_tile(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share
) noexcept nogil:
    cdef Py_ssize_t first = share.first_result, channels = share.results, pitch = job.result_pitch
    cdef FeatureMap residual = job.result
    cdef Pixels run = Pixels(
        work.result, pitch, NULL, work.result, pitch, product_of(tile.count), channels
    )
    if job.residual or job.activation != NO_ACTIVATION:
        if STORES_REALS and job.result.steps.channel == 1 and channels % LANES == 0:
            finish_into_result(job, work, tile, share)
            return
        if job.residual:
            residual.data, run.residual = job.residual, work.residual
            copy_tile(&residual, tile, first, channels, work.residual, pitch, True)
        finish(run, job.activation)
    if not job.writes_in_place:
        copy_tile(&job.result, tile, first, channels, work.result, pitch, False)
