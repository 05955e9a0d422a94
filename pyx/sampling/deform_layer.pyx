"""Describing a deformable convolution, and laying out its map and its filters for the kernels."""

from common.pack cimport Steps, pack, unpack
from common.parallel cimport SCRATCH_BYTES, allocate, refuse, run_tasks
from common.windows cimport Axis
from runtime.abi cimport AnyArray, Array, Call, Integers
from simd.storage cimport STORES_REALS, stored, to_real
from simd.vector cimport ceil_divide, real

cdef enum:
    RUN = 128  # Pixels of a chunk that are transposed at once, in half the L1 cache.


cdef Layer deformable_layer(
    Call* call, Array x, Array weight, const real* packed, AnyArray offset, const stored* mask,
    Integers window, Py_ssize_t groups, bint channels_last, double held,
) noexcept nogil:
    cdef Layer layer
    cdef int number, at = 1 if channels_last else 2
    for number in range(2):
        layer.axes[number] = Axis(
            x.shape[at + number], offset.shape[at + number], weight.shape[at + number],
            window.items[number], window.items[2 + 2 * number], window.items[3 + 2 * number],
            window.items[6 + number],
        )
    cdef Py_ssize_t pairs = offset.shape[3 if channels_last else 1] // 2
    cdef Py_ssize_t offset_groups = pairs // (layer.axes[0].kernel * layer.axes[1].kernel)
    layer.filters = filters_of(weight, groups, offset_groups, channels_last)
    layer.call, layer.images, layer.channels_last = call, x.shape[0], channels_last
    layer.pixels = layer.axes[0].size * layer.axes[1].size
    layer.windows = layer.axes[0].count * layer.axes[1].count
    layer.x, layer.packed, layer.mask = <const stored*>x.data, packed, mask
    layer.offset, layer.offset_size = offset.data, offset.item_size
    layer.spare_bytes = max(held, <double>SCRATCH_BYTES)
    return layer


cdef struct Interleaving:
    const Layer* layer
    stored* copy


cdef void interleaving_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a run of pixels of a chunk of an image."""
    cdef const Interleaving* job = <const Interleaving*>shared
    cdef const Filters* filters = &job.layer.filters
    cdef Py_ssize_t pixels = job.layer.pixels, runs = ceil_divide(pixels, RUN), item, start
    cdef real[RUN * CHUNK] buffer
    cdef Span chunk, run
    cdef const stored* source
    cdef stored* target
    for item in range(first, last):
        chunk = block_of(filters, item // runs % filters.chunks, 0).chunk
        run = span_of(item % runs, RUN, pixels)
        start = (item // runs // filters.chunks * filters.channels + chunk.first) * pixels
        source, target = job.layer.x + start + run.first, job.copy + start + run.first * chunk.count
        if STORES_REALS and chunk.count == CHUNK:
            pack(source, Steps(pixels, 1), CHUNK, run.count, <real*>target, CHUNK)
        else:
            pack(source, Steps(pixels, 1), chunk.count, run.count, buffer, CHUNK)
            unpack(buffer, CHUNK, chunk.count, run.count, target, Steps(1, chunk.count))


cdef void interleave_chunks(Layer* layer, int threads) noexcept nogil:
    if layer.channels_last:
        return
    cdef double size = <double>layer.images * layer.filters.channels * layer.pixels * sizeof(stored)
    cdef Interleaving job = Interleaving(layer, <stored*>allocate(layer.call, size))
    cdef Py_ssize_t runs = layer.images * layer.filters.chunks * ceil_divide(layer.pixels, RUN)
    run_tasks(layer.call, interleaving_task, &job, runs, threads, 0)
    layer.x = job.copy
    layer.spare_bytes -= size


cdef struct Packing:
    Filters filters
    const stored* weight
    real* packed


cdef inline void pack_row(
    const stored* source, Steps steps, Py_ssize_t channels, Py_ssize_t taps, real* row
) noexcept nogil:
    cdef Py_ssize_t channel, tap
    if steps.pixel == 1 and steps.channel == taps:
        for tap in range(channels * taps):
            row[tap] = to_real(source[tap])
        return
    for tap in range(taps):
        for channel in range(channels):
            row[channel * taps + tap] = to_real(source[channel * steps.channel + tap * steps.pixel])


cdef void packing_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a block."""
    cdef const Packing* job = <const Packing*>shared
    cdef const Filters* filters = &job.filters
    cdef Py_ssize_t length = filters.group_channels * filters.taps, item, group, output
    cdef const stored* source
    cdef Block block
    cdef Piece piece
    for item in range(first, last):
        block = block_of(filters, item % filters.chunks, item // filters.chunks)
        for group in range(block.groups.first, block.groups.first + block.groups.count):
            piece = piece_of(filters, &block, group)
            source = job.weight + group * filters.group_outputs * length
            source += place_in_filter(filters, &block, group, &piece)
            for output in range(filters.group_outputs):
                pack_row(
                    source + output * length, filters.steps, piece.channels.count,
                    block.section.count, job.packed + piece.matrix + output * piece.lines.count,
                )


cdef public void pack_deformable_filters(
    Call* call, Array weight, Py_ssize_t groups, Py_ssize_t offset_groups, bint channels_last,
    AnyArray packed, int threads
) noexcept nogil:
    cdef Packing job
    job.filters = filters_of(weight, groups, offset_groups, channels_last)
    job.weight, job.packed = <const stored*>weight.data, <real*>packed.data
    if packed.size * packed.item_size != weight.size * <Py_ssize_t>sizeof(real):
        refuse(call, "the packed form must have a real for each weight")
    run_tasks(call, packing_task, &job, job.filters.sections * job.filters.chunks, threads, 0)
