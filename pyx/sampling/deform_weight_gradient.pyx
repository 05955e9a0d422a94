"""The gradient of a deformable convolution's weight: each block of columns times `dy`.

A layer with few blocks has its tiles cut into slices as well, by its shapes alone, so that there is
work for many threads. The slices' sums are then added in order.
"""

from libc.string cimport memset

from common.pack cimport Steps
from common.parallel cimport allocate, run_tasks, should_stop
from gemm.matrices cimport Matrix
from gemm.packing cimport pack_panels
from gemm.strided cimport Left
from sampling.deform_columns cimport Sampler, locate_section, sample_columns
from sampling.deform_layer cimport (
    LINES, PITCH, TILE, Block, Filters, Layer, Piece, Span, Tile, affordable_threads, block_of,
    fewest_tiles, piece_of, place_in_filter, place_of, span_of, tile_of, window_steps,
)
from sampling.deform_product cimport Upcoming, multiply_by_panels
from simd.storage cimport stored, to_stored
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    OUTPUTS = 256  # of each group, in one item
    WANTED_ITEMS = 16  # So the slices' sums take less than 10 MB in float32.
    RUN = 16  # Tiles that are summed in reals before they join the totals, and a slice's fewest.


cdef struct Job:
    const Layer* layer
    const stored* dy
    stored* dweight
    Py_ssize_t parts  # that a group's outputs are cut into
    Py_ssize_t slices, slice_tiles
    real* slice_sums  # For each slice, an array like the weight. NULL if there is only one.


cdef struct Scratch:
    real[LINES * PITCH] columns
    real[TILE * OUTPUTS] panels  # of dy
    real[LINES * (OUTPUTS + LANES)] sums  # with a row for each line
    double[LINES * (OUTPUTS + LANES)] totals
    Sampler sampler


cdef inline Py_ssize_t weight_size(const Filters* filters) noexcept nogil:
    return filters.outputs * filters.group_channels * filters.taps


cdef inline Py_ssize_t pitch_of(Span outputs) noexcept nogil:
    """An odd number of vectors keeps the rows out of each other's sets in the cache."""
    return whole_vectors(outputs.count) | LANES


cdef inline void add_tile(
    const Job* job, Tile tile, const Block* block, Span outputs, Scratch* scratch
) noexcept nogil:
    cdef const Layer* layer = job.layer
    cdef Py_ssize_t total = layer.filters.outputs, pitch = pitch_of(outputs), group, output
    cdef Steps steps = window_steps(layer, total)
    cdef Span lines
    locate_section(layer, tile, block, False, &scratch.sampler)
    sample_columns(layer, tile, block, &scratch.sampler, False, scratch.columns)
    for group in range(block.groups.first, block.groups.first + block.groups.count):
        lines = piece_of(&layer.filters, block, group).lines
        output = group * layer.filters.group_outputs + outputs.first
        pack_panels(
            Matrix(job.dy + place_of(layer, total, tile, output), steps.channel, steps.pixel),
            outputs.count, tile.windows.count, scratch.panels,
        )
        multiply_by_panels(
            Left(&scratch.columns[lines.first * PITCH], PITCH, 1), scratch.panels,
            &scratch.sums[lines.first * pitch], pitch, lines.count, outputs.count,
            tile.windows.count, True, Upcoming(0, 0),
        )


cdef inline void store_totals(
    const Job* job, const Block* block, Span outputs, Py_ssize_t slice_number, const double* totals
) noexcept nogil:
    cdef const Filters* filters = &job.layer.filters
    cdef Py_ssize_t length = filters.group_channels * filters.taps, pitch = pitch_of(outputs)
    cdef Py_ssize_t group, output, channel, tap, start, at
    cdef const double* total
    cdef Piece piece
    for group in range(block.groups.first, block.groups.first + block.groups.count):
        piece = piece_of(filters, block, group)
        start = slice_number * weight_size(filters) + place_in_filter(filters, block, group, &piece)
        start += (group * filters.group_outputs + outputs.first) * length
        for output in range(outputs.count):
            total = totals + piece.lines.first * pitch + output
            for channel in range(piece.channels.count):
                at = start + output * length + channel * filters.steps.channel
                for tap in range(block.section.count):
                    if job.slice_sums:
                        job.slice_sums[at + tap * filters.steps.pixel] = <real>total[0]
                    else:
                        job.dweight[at + tap * filters.steps.pixel] = to_stored(<real>total[0])
                    total += pitch


cdef void block_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* memory
) noexcept nogil:
    """An item is a block's gradient for some outputs, over a slice of the tiles."""
    cdef const Job* job = <const Job*>shared
    cdef const Layer* layer = job.layer
    cdef const Filters* filters = &layer.filters
    cdef Scratch* scratch = <Scratch*>memory
    cdef Py_ssize_t blocks = filters.chunks * filters.sections, each = fewest_tiles(layer)
    cdef Py_ssize_t item, slice_number, size, run, number, i
    cdef Span outputs, tiles
    cdef Block block
    for item in range(first, last):
        block = block_of(filters, item % filters.chunks, item % blocks // filters.chunks)
        outputs = span_of(item // blocks % job.parts, OUTPUTS, filters.group_outputs)
        slice_number = item // blocks // job.parts
        tiles = span_of(slice_number, job.slice_tiles, layer.images * each)
        size = block.chunk.count * block.section.count * pitch_of(outputs)
        memset(scratch.totals, 0, size * sizeof(double))
        for run from 0 <= run < tiles.count by RUN:
            if should_stop(layer.call):
                return
            memset(scratch.sums, 0, size * sizeof(real))
            for number in range(tiles.first + run, tiles.first + min(run + RUN, tiles.count)):
                add_tile(job, tile_of(layer, number, each), &block, outputs, scratch)
            for i in range(size):
                scratch.totals[i] += scratch.sums[i]
        store_totals(job, &block, outputs, slice_number, scratch.totals)


cdef void slices_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* memory
) noexcept nogil:
    """An item is an element of the gradient."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t size = weight_size(&job.layer.filters), item, slice_number
    cdef real total
    for item in range(first, last):
        total = 0
        for slice_number in range(job.slices):
            total += job.slice_sums[slice_number * size + item]
        job.dweight[item] = to_stored(total)


cdef void deformable_weight_gradient(
    const Layer* layer, const stored* dy, stored* dweight, int threads
) noexcept nogil:
    cdef Py_ssize_t parts = ceil_divide(layer.filters.group_outputs, OUTPUTS)
    cdef Py_ssize_t items = layer.filters.chunks * layer.filters.sections * parts
    cdef Py_ssize_t tiles = layer.images * fewest_tiles(layer), size = weight_size(&layer.filters)
    cdef Py_ssize_t slices = min(ceil_divide(WANTED_ITEMS, items), max(tiles // RUN, 1))
    cdef Py_ssize_t slice_tiles = ceil_divide(tiles, slices)
    slices = ceil_divide(tiles, slice_tiles)
    cdef Job job = Job(layer, dy, dweight, parts, slices, slice_tiles, NULL)
    if job.slices > 1:
        job.slice_sums = <real*>allocate(layer.call, <double>job.slices * size * sizeof(real))
    threads = affordable_threads(layer.spare_bytes / 3, sizeof(Scratch), threads)
    run_tasks(layer.call, block_task, &job, items * job.slices, threads, sizeof(Scratch))
    if job.slices > 1:
        run_tasks(layer.call, slices_task, &job, size, threads, 0)
