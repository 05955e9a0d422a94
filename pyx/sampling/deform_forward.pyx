"""Deformable convolution: each block of columns is multiplied as soon as it has been sampled."""

from common.pack cimport Steps, unpack
from common.parallel cimport run_tasks, should_stop
from gemm.operands cimport MR, NR
from gemm.strided cimport Left
from runtime.abi cimport AnyArray, Array, Call, Integers
from sampling.deform_columns cimport Sampler, likely_pixels, locate_section, sample_columns
from sampling.deform_layer cimport (
    LINES, PITCH, TILE, Block, Filters, Layer, Piece, Span, Tile, affordable_threads, block_of,
    chunk_with, deformable_layer, fewest_tiles, interleave_chunks, piece_of, place_of, span_of,
    tile_of, window_steps,
)
from sampling.deform_product cimport Upcoming, multiply_by_panels
from simd.storage cimport stored, to_real
from simd.vector cimport LANES, ceil_divide, real, splat, store_reals

cdef enum:
    MOST_OUTPUTS = 512  # in one item, which bounds its sums
    FEWEST_OUTPUTS = 8 * MR  # that are worth sampling a tile again for
    FEWEST_WINDOWS = 64  # that are worth reading the filters again for


cdef struct Job:
    Layer layer
    const stored* bias
    stored* y
    Py_ssize_t tiles  # of an image
    Py_ssize_t outputs  # of an item


cdef struct Scratch:
    real[LINES * TILE] columns
    real[MOST_OUTPUTS * PITCH] sums
    Sampler sampler


cdef inline void start_sums(const Job* job, Tile tile, Span outputs, real* sums) noexcept nogil:
    cdef Py_ssize_t output, window
    cdef real bias
    for output in range(outputs.count):
        bias = to_real(job.bias[outputs.first + output]) if job.bias else 0
        for window from 0 <= window < tile.windows.count by LANES:
            store_reals(sums + output * PITCH + window, splat(bias))


cdef inline void add_block(
    const Layer* layer, Tile tile, const Block* block, Span outputs, Upcoming upcoming,
    Scratch* scratch,
) noexcept nogil:
    cdef Py_ssize_t each = layer.filters.group_outputs, group, first, stop, depth
    cdef Piece piece
    for group in range(block.groups.first, block.groups.first + block.groups.count):
        piece = piece_of(&layer.filters, block, group)
        first, depth = max(group * each, outputs.first), piece.lines.count
        stop = min((group + 1) * each, outputs.first + outputs.count)
        if first < stop:
            multiply_by_panels(
                Left(layer.packed + piece.matrix + (first - group * each) * depth, depth, 1),
                &scratch.columns[piece.lines.first * TILE],
                &scratch.sums[(first - outputs.first) * PITCH], PITCH, stop - first,
                tile.windows.count, depth, True, upcoming,
            )


cdef inline bint add_blocks(
    const Layer* layer, Tile tile, Span outputs, Scratch* scratch
) noexcept nogil:
    """Add every block that reaches these outputs. Return False if the call has been stopped."""
    cdef const Filters* filters = &layer.filters
    cdef Py_ssize_t first_group = outputs.first // filters.group_outputs, section, chunk
    cdef Py_ssize_t groups_end = ceil_divide(outputs.first + outputs.count, filters.group_outputs)
    cdef Py_ssize_t first = chunk_with(filters, first_group * filters.group_channels)
    cdef Py_ssize_t last = chunk_with(filters, groups_end * filters.group_channels - 1)
    cdef Upcoming upcoming
    cdef Block block
    for section in range(filters.sections):
        for chunk in range(first, last + 1):
            if should_stop(layer.call):
                return False
            block = block_of(filters, chunk, section)
            if chunk == first or chunk % filters.offset_group_chunks == 0:
                locate_section(layer, tile, &block, False, &scratch.sampler)
            sample_columns(layer, tile, &block, &scratch.sampler, True, scratch.columns)
            upcoming = likely_pixels(layer, tile, chunk + 1 if chunk < last else first)
            add_block(layer, tile, &block, outputs, upcoming, scratch)
    return True


cdef void tile_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* memory
) noexcept nogil:
    """An item is some outputs of a tile."""
    cdef const Job* job = <const Job*>shared
    cdef const Layer* layer = &job.layer
    cdef Scratch* scratch = <Scratch*>memory
    cdef Py_ssize_t total = layer.filters.outputs, tiles = layer.images * job.tiles, item
    cdef Steps steps = window_steps(layer, total)
    cdef Span outputs
    cdef Tile tile
    for item in range(first, last):
        tile = tile_of(layer, item % tiles, job.tiles)
        outputs = span_of(item // tiles, job.outputs, total)
        start_sums(job, tile, outputs, scratch.sums)
        if not add_blocks(layer, tile, outputs, scratch):
            return
        # The sums have windows side by side, so here those take the place of channels.
        unpack(
            scratch.sums, PITCH, tile.windows.count, outputs.count,
            job.y + place_of(layer, total, tile, outputs.first), Steps(steps.pixel, steps.channel),
        )


cdef inline Py_ssize_t share_out(Job* job, int threads) noexcept nogil:
    """Cut the result so that threads get equal shares, which changes no bit. Return the items."""
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t outputs = layer.filters.outputs, parts = ceil_divide(outputs, MOST_OUTPUTS)
    cdef Py_ssize_t even = ceil_divide(fewest_tiles(layer), threads) * threads
    job.tiles = fewest_tiles(layer)
    if layer.images % threads and even * max(<int>FEWEST_WINDOWS, <int>NR) <= layer.windows:
        job.tiles = even
    cdef Py_ssize_t tiles = layer.images * job.tiles
    parts = max(parts, min(ceil_divide(threads, tiles), outputs // FEWEST_OUTPUTS))
    job.outputs = ceil_divide(outputs, parts)
    return tiles * ceil_divide(outputs, job.outputs)


cdef public void deform_conv(
    Call* call, Array x, Array weight, const real* packed, AnyArray offset, const stored* mask,
    Integers window, Py_ssize_t groups, bint channels_last, double held, const stored* bias,
    stored* y, int threads
) noexcept nogil:
    cdef Job job
    job.layer = deformable_layer(
        call, x, weight, packed, offset, mask, window, groups, channels_last, held
    )
    job.bias, job.y = bias, y
    interleave_chunks(&job.layer, threads)
    threads = affordable_threads(job.layer.spare_bytes, sizeof(Scratch), threads)
    run_tasks(call, tile_task, &job, share_out(&job, threads), threads, sizeof(Scratch))
