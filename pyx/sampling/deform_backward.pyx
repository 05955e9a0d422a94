"""The gradients of a deformable convolution that go through its columns: `x`, `offset` and `mask`.

The gradient of a block of columns is the transposed filters times `dy`. For `x`, a task owns a band
of one chunk, and goes through the tiles. A point's gradients are sums over the chunks instead, so
there a task owns a tile. The first pass keeps each chunk's terms for the second if there is room.
Otherwise the second works them out again, to the same bits.
"""

from libc.stdint cimport uint32_t
from libc.string cimport memset

from common.pack cimport Steps, steps_of
from common.parallel cimport allocate, run_tasks, should_stop, whole_lines
from gemm.matrices cimport BLOCK_DEPTH, Matrix
from gemm.packing cimport pack_panels
from gemm.strided cimport Left
from runtime.abi cimport AnyArray, Array, Call, Integers
from sampling.band cimport Band, add_to_band, band_bytes, clear_band, store_band
from sampling.deform_columns cimport (
    Sampler, chunk_pixels, likely_pixels, lines_to_rows, locate_section,
)
from sampling.deform_layer cimport (
    CHUNK, LINES, PITCH, SECTION, TILE, Block, Filters, Layer, Piece, Span, Tile,
    affordable_threads, block_of, chunk_with, deformable_layer, fewest_tiles, interleave_chunks,
    piece_of, place_of, span_of, tile_of, window_steps,
)
from sampling.deform_product cimport Upcoming, multiply_by_panels
from sampling.deform_weight_gradient cimport deformable_weight_gradient
from sampling.interpolate cimport dot_with_pixels
from sampling.taps cimport BILINEAR_TAPS, NO_AXIS, Products, Taps, differentiate
from simd.storage cimport stored, to_real, to_stored
from simd.vector cimport ceil_divide, real, whole_vectors

cdef enum:
    TERMS = 3  # of a point: for its offset down, its offset across and its mask


cdef struct Job:
    Layer layer
    const stored* dy
    stored* dx
    void* doffset
    stored* dmask
    Py_ssize_t bands, band_pixels  # of one chunk of an image
    real* kept  # For each image, chunk and tap, TERMS lines of all the windows; or NULL.


cdef struct Terms:  # For each tap of a section, TERMS lines of a tile's windows.
    real* data  # or NULL
    Py_ssize_t pitch


cdef struct Scratch:
    real[LINES * PITCH] dcolumns
    real[BLOCK_DEPTH * TILE] panels  # of dy
    real[SECTION * TERMS * TILE] terms
    real[SECTION * TERMS * TILE] totals
    Products products
    Sampler sampler


cdef inline void find_dcolumns(
    const Job* job, Tile tile, const Block* block, Upcoming upcoming, Scratch* scratch
) noexcept nogil:
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t total = layer.filters.outputs, each = layer.filters.group_outputs
    cdef Py_ssize_t group, output, depth
    cdef Steps steps = window_steps(layer, total)
    cdef const stored* dy
    cdef Piece piece
    cdef Span lines
    for group in range(block.groups.first, block.groups.first + block.groups.count):
        piece = piece_of(&layer.filters, block, group)
        lines = piece.lines
        for output from 0 <= output < each by BLOCK_DEPTH:
            depth = min(each - output, <Py_ssize_t>BLOCK_DEPTH)
            dy = job.dy + place_of(layer, total, tile, group * each + output)
            pack_panels(
                Matrix(dy, steps.pixel, steps.channel), tile.windows.count, depth, scratch.panels
            )
            multiply_by_panels(
                Left(layer.packed + piece.matrix + output * lines.count, 1, lines.count),
                scratch.panels, &scratch.dcolumns[lines.first * PITCH], PITCH,
                lines.count, tile.windows.count, depth, output > 0, upcoming,
            )


cdef void pull_back_block(
    const Job* job, Tile tile, const Block* block, const Band* band, Terms terms, Scratch* scratch
) noexcept nogil:
    """Add a located block's gradient to `band`, and fill in `terms`. Either may be NULL."""
    cdef const Layer* layer = &job.layer
    cdef const real* rows = scratch.sampler.rows
    cdef const Taps* points
    cdef real* lines
    cdef Py_ssize_t tap
    cdef Upcoming upcoming = Upcoming(0, 0)
    if terms.data:
        upcoming = likely_pixels(layer, tile, chunk_with(&layer.filters, block.chunk.first))
    find_dcolumns(job, tile, block, upcoming, scratch)
    for tap in range(block.section.count):
        points = &scratch.sampler.points[tap]
        lines_to_rows(scratch.dcolumns, tile, block, tap, &scratch.sampler)
        if band:
            add_to_band(band[0], points, rows, CHUNK)
        if terms.data:
            dot_with_pixels(
                points, chunk_pixels(layer, tile.image, block), rows, CHUNK,
                &scratch.products, False,
            )
            lines = terms.data + tap * TERMS * terms.pitch
            differentiate(points, &scratch.products, 0, lines)
            differentiate(points, &scratch.products, 1, lines + terms.pitch)
            differentiate(points, &scratch.products, NO_AXIS, lines + 2 * terms.pitch)


cdef inline Terms kept_terms(
    const Job* job, Tile tile, Py_ssize_t chunk, const Block* block
) noexcept nogil:
    cdef const Filters* filters = &job.layer.filters
    cdef Py_ssize_t pitch = whole_vectors(job.layer.windows)
    cdef Py_ssize_t tap = (tile.image * filters.chunks + chunk) * filters.taps + block.section.first
    return Terms(job.kept + tap * TERMS * pitch + tile.windows.first, pitch)


# The gradient of x


cdef inline bint reaches(const Sampler* sampler, const Block* block, Band band) noexcept nogil:
    cdef uint32_t first = band.first, pixels = band.pixels, found = 0
    cdef Py_ssize_t tap, corner, i
    for tap in range(block.section.count):
        for corner in range(BILINEAR_TAPS):
            for i in range(sampler.points[tap].points):
                found |= <uint32_t>sampler.points[tap].pixels[corner][i] - first < pixels
        if found:
            return True
    return False


cdef inline bint fill_band(
    const Job* job, Py_ssize_t image, Py_ssize_t chunk, Py_ssize_t number, Band band,
    Scratch* scratch,
) noexcept nogil:
    """A tile's terms are kept by the band that is level with it. Return False if stopped."""
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t tiles = fewest_tiles(layer), section, i
    cdef bint keeps
    cdef Block block
    cdef Tile tile
    for section in range(layer.filters.sections):
        block = block_of(&layer.filters, chunk, section)
        for i in range(tiles):
            if should_stop(layer.call):
                return False
            tile = tile_of(layer, image * tiles + i, tiles)
            keeps = job.kept != NULL and i * job.bands // tiles == number
            locate_section(layer, tile, &block, keeps, &scratch.sampler)
            if keeps:
                pull_back_block(
                    job, tile, &block, &band, kept_terms(job, tile, chunk, &block), scratch
                )
            elif reaches(&scratch.sampler, &block, band):
                pull_back_block(job, tile, &block, &band, Terms(NULL, 0), scratch)
    return True


cdef void band_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* memory
) noexcept nogil:
    """An item is a band of a chunk of an image."""
    cdef const Job* job = <const Job*>shared
    cdef const Filters* filters = &job.layer.filters
    cdef Steps steps = steps_of(filters.channels, job.layer.pixels, job.layer.channels_last)
    cdef double* sums = <double*>(memory + whole_lines(sizeof(Scratch)))
    cdef Py_ssize_t item, image, chunk, start
    cdef Span channels, pixels
    cdef Band band
    for item in range(first, last):
        image, chunk = item // job.bands // filters.chunks, item // job.bands % filters.chunks
        channels = block_of(filters, chunk, 0).chunk
        pixels = span_of(item % job.bands, job.band_pixels, job.layer.pixels)
        band = Band(sums, pixels.first, pixels.count, channels.count)
        clear_band(band)
        if not fill_band(job, image, chunk, item % job.bands, band, <Scratch*>memory):
            return
        start = image * filters.channels * job.layer.pixels + channels.first * steps.channel
        store_band(band, job.dx + start, steps)


cdef inline void scatter_to_x(Job* job, int threads) noexcept nogil:
    """Bands are as large as the threads and the memory allow, since those that a tile reaches each
    repeat its product."""
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t maps = layer.images * layer.filters.chunks
    cdef Py_ssize_t channels = min(layer.filters.offset_group_channels, <Py_ssize_t>CHUNK)
    cdef double room = layer.spare_bytes / 3 / threads / band_bytes(0, channels)
    cdef Py_ssize_t largest = <Py_ssize_t>max(min(room, <double>layer.pixels), 1.0)
    job.bands = max(ceil_divide(threads, maps), ceil_divide(layer.pixels, largest))
    job.band_pixels = ceil_divide(layer.pixels, job.bands)
    job.bands = ceil_divide(layer.pixels, job.band_pixels)
    run_tasks(
        layer.call, band_task, job, maps * job.bands, threads,
        whole_lines(sizeof(Scratch)) + band_bytes(job.band_pixels, channels),
    )


# The gradients of offset and mask


cdef inline void store_offset_gradient(
    const Job* job, Tile tile, Py_ssize_t channel, const real* line
) noexcept nogil:
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t channels = 2 * layer.filters.offset_groups * layer.filters.taps, i
    cdef Py_ssize_t start = place_of(layer, channels, tile, channel)
    cdef Py_ssize_t step = window_steps(layer, channels).pixel
    for i in range(tile.windows.count):
        if layer.offset_size == sizeof(double):
            (<double*>job.doffset)[start + i * step] = line[i]
        elif layer.offset_size == sizeof(float):
            (<float*>job.doffset)[start + i * step] = <float>line[i]
        else:
            (<stored*>job.doffset)[start + i * step] = to_stored(line[i])


cdef inline void store_point_gradients(
    const Job* job, Tile tile, Py_ssize_t channel, real* totals
) noexcept nogil:
    """Store one tap's totals. The offsets' have yet to be multiplied by the mask."""
    cdef const Layer* layer = &job.layer
    cdef Py_ssize_t channels = layer.filters.offset_groups * layer.filters.taps, axis, i
    cdef Py_ssize_t start = place_of(layer, channels, tile, channel)
    cdef Py_ssize_t step = window_steps(layer, channels).pixel
    for axis in range(2 if job.doffset else 0):
        for i in range(tile.windows.count if layer.mask else 0):
            totals[axis * TILE + i] *= to_real(layer.mask[start + i * step])
        store_offset_gradient(job, tile, 2 * channel + axis, totals + axis * TILE)
    for i in range(tile.windows.count if job.dmask else 0):
        job.dmask[start + i * step] = to_stored(totals[2 * TILE + i])


cdef inline Terms terms_of(
    const Job* job, Tile tile, Py_ssize_t chunk, const Block* block, Scratch* scratch
) noexcept nogil:
    if job.kept:
        return kept_terms(job, tile, chunk, block)
    if chunk % job.layer.filters.offset_group_chunks == 0:
        locate_section(&job.layer, tile, block, True, &scratch.sampler)
    cdef Terms terms = Terms(&scratch.terms[0], TILE)
    pull_back_block(job, tile, block, NULL, terms, scratch)
    return terms


cdef void points_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* memory
) noexcept nogil:
    """An item is a section of an offset group of a tile."""
    cdef const Job* job = <const Job*>shared
    cdef const Filters* filters = &job.layer.filters
    cdef Scratch* scratch = <Scratch*>memory
    cdef Py_ssize_t tiles = fewest_tiles(&job.layer), each = filters.offset_group_chunks
    cdef Py_ssize_t item, group, section, chunk, line, tap, i
    cdef Block block
    cdef Terms terms
    cdef Tile tile
    for item in range(first, last):
        tile = tile_of(&job.layer, item // filters.sections // filters.offset_groups, tiles)
        group, section = item // filters.sections % filters.offset_groups, item % filters.sections
        memset(scratch.totals, 0, sizeof(scratch.totals))
        for chunk in range(group * each, (group + 1) * each):
            if should_stop(job.layer.call):
                return
            block = block_of(filters, chunk, section)
            terms = terms_of(job, tile, chunk, &block, scratch)
            for line in range(block.section.count * TERMS):
                for i in range(tile.windows.count):
                    scratch.totals[line * TILE + i] += terms.data[line * terms.pitch + i]
        for tap in range(span_of(section, SECTION, filters.taps).count):
            store_point_gradients(
                job, tile, group * filters.taps + section * SECTION + tap,
                &scratch.totals[tap * TERMS * TILE],
            )


cdef public void deform_conv_backward(
    Call* call, Array x, Array weight, const real* packed, AnyArray offset, const stored* mask,
    Integers window, Py_ssize_t groups, bint channels_last, double held, const stored* dy,
    stored* dx, stored* dweight, AnyArray doffset, stored* dmask, int threads
) noexcept nogil:
    """The kept terms, the threads' blocks and their bands each get a third of the scratch."""
    cdef Job job
    cdef Layer* layer = &job.layer
    job.layer = deformable_layer(
        call, x, weight, packed, offset, mask, window, groups, channels_last, held
    )
    job.dy, job.dx, job.doffset, job.dmask, job.kept = dy, dx, doffset.data, dmask, NULL
    cdef bint wants_points = job.doffset != NULL or dmask != NULL
    cdef Py_ssize_t sections = layer.filters.offset_groups * layer.filters.sections
    cdef double terms = <double>layer.images * layer.filters.chunks * layer.filters.taps * TERMS
    cdef double kept_bytes = terms * whole_vectors(layer.windows) * sizeof(real)
    if dweight or wants_points:
        interleave_chunks(layer, threads)
    if dweight:
        deformable_weight_gradient(layer, dy, dweight, threads)
    threads = affordable_threads(layer.spare_bytes / 3, sizeof(Scratch), threads)
    if dx and wants_points and kept_bytes <= layer.spare_bytes / 3:
        job.kept = <real*>allocate(call, kept_bytes)
    if dx:
        scatter_to_x(&job, threads)
    if wants_points:
        run_tasks(
            call, points_task, &job, layer.images * fewest_tiles(layer) * sections, threads,
            sizeof(Scratch),
        )
