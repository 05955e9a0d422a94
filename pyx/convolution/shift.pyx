"""The shift op, which moves each group of channels by its own offset."""

from common.pack cimport clear_pixels
from common.parallel cimport run_tasks
from convolution.copy cimport copy_short
from convolution.geometry cimport FeatureMap, map_of
from runtime.abi cimport Array, Call
from simd.storage cimport stored


cdef struct Job:
    FeatureMap x
    stored* y
    const Py_ssize_t* moves  # for each run of channels: its first, its length, a row and a column
    Py_ssize_t runs


cdef void shift_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one row of one image."""
    cdef const Job* job = <const Job*>shared
    cdef const FeatureMap* x = &job.x
    cdef Py_ssize_t width = x.sizes[3], item, run, row, start, stop, offset, i
    cdef const Py_ssize_t* move
    cdef const stored* source
    cdef stored* target
    for item in range(first, last):
        for run in range(job.runs):
            move = job.moves + 4 * run
            row = item % x.sizes[2]
            offset = item // x.sizes[2] * x.strides[0] + row * x.strides[2]
            offset += move[0] * x.steps.channel
            target, source = job.y + offset, NULL
            start, stop = max(-move[3], 0), min(width - move[3], width)
            if 0 <= row + move[2] < x.sizes[2] and start < stop:
                source = x.data + offset + (move[2] * width + start + move[3]) * x.steps.pixel
            else:
                start = stop = 0
            clear_pixels(target, x.steps, move[1], start)
            clear_pixels(target + stop * x.steps.pixel, x.steps, move[1], width - stop)
            target += start * x.steps.pixel
            if x.steps.pixel == 1:
                for i in range(move[1] if source != NULL else 0):
                    offset = i * x.steps.channel
                    copy_short(target + offset, source + offset, stop - start)
            else:
                for i in range(stop - start):
                    copy_short(target + i * x.steps.pixel, source + i * x.steps.pixel, move[1])


cdef public void shift(
    Call* call,
    Array x,  # in
    stored* y,  # out: shaped like x, and not empty
    const Py_ssize_t* moves,  # in: (runs, 4), as in Job
    Py_ssize_t runs,
    bint channels_last,
    int threads,
) noexcept nogil:
    """Fill each run of `y`'s channels from that far along in `x`."""
    cdef Job job = Job(map_of(x, channels_last, False), y, moves, runs)
    run_tasks(call, shift_task, &job, job.x.sizes[0] * job.x.sizes[2], threads, 0)
