"""A block of columns is sampled with channels in the lanes, and multiplied with windows there."""

from libc.string cimport memset

from common.windows cimport Axis, extent
from gemm.operands cimport NR
from sampling.deform_layer cimport (
    CHUNK, PITCH, TILE, Block, Layer, Piece, Span, Tile, block_of, piece_of, place_of, window_steps,
)
from sampling.deform_product cimport Upcoming
from sampling.interpolate cimport Pixels, interpolate
from sampling.taps cimport ZEROS, Lattice, Taps, bilinear, locate, scale_weights
from simd.storage cimport stored, to_real
from simd.vector cimport LANES, load_reals, real, splat, store_reals, transpose, vec, whole_vectors

cdef enum:
    USUAL_OFFSET = 5  # rows. Pixels this near to a tile are prefetched,
    MOST_PREFETCHED = 256 << 10  # unless they would take over half of the L2 cache.


cdef inline void add_offsets(
    const Layer* layer, Tile tile, Py_ssize_t channel, const double* corners, double tap,
    double* positions,
) noexcept nogil:
    """Add one channel of `offset` to the places of a tap, along one axis."""
    cdef Py_ssize_t channels = 2 * layer.filters.offset_groups * layer.filters.taps, i
    cdef Py_ssize_t start = place_of(layer, channels, tile, channel)
    cdef Py_ssize_t step = window_steps(layer, channels).pixel
    cdef const void* offset = layer.offset
    if layer.offset_size == sizeof(double):
        for i in range(tile.windows.count):
            positions[i] = corners[i] + tap + (<const double*>offset)[start + i * step]
    elif layer.offset_size == sizeof(float):
        for i in range(tile.windows.count):
            positions[i] = corners[i] + tap + (<const float*>offset)[start + i * step]
    else:
        for i in range(tile.windows.count):
            positions[i] = corners[i] + tap + to_real((<const stored*>offset)[start + i * step])


cdef inline void apply_mask(
    const Layer* layer, Tile tile, Py_ssize_t channel, Taps* points
) noexcept nogil:
    cdef Py_ssize_t channels = layer.filters.offset_groups * layer.filters.taps, i
    cdef Py_ssize_t step = window_steps(layer, channels).pixel
    cdef const stored* mask = layer.mask + place_of(layer, channels, tile, channel)
    cdef real[TILE] factors
    for i in range(tile.windows.count):
        factors[i] = to_real(mask[i * step])
    scale_weights(points, factors)


cdef inline void find_corners(
    const Layer* layer, Tile tile, double* tops, double* lefts
) noexcept nogil:
    """Find where each window's first tap lies before it is moved."""
    cdef Py_ssize_t width = layer.axes[1].count, i
    cdef Py_ssize_t row = tile.windows.first // width, column = tile.windows.first % width
    for i in range(tile.windows.count):
        tops[i] = row * layer.axes[0].stride - layer.axes[0].before
        lefts[i] = column * layer.axes[1].stride - layer.axes[1].before
        column += 1
        if column == width:
            row, column = row + 1, 0


cdef void locate_section(
    const Layer* layer, Tile tile, const Block* block, bint with_slopes, Sampler* sampler
) noexcept nogil:
    cdef Lattice lattice = bilinear(layer.axes[0].size, layer.axes[1].size, ZEROS)
    cdef double[2][TILE] corners
    cdef Py_ssize_t[2] along
    cdef Py_ssize_t tap, channel, i
    cdef Taps* points = sampler.points
    cdef int axis
    find_corners(layer, tile, corners[0], corners[1])
    for tap in range(block.section.first, block.section.first + block.section.count):
        channel = block.offset_group * layer.filters.taps + tap
        along[0], along[1] = tap // layer.axes[1].kernel, tap % layer.axes[1].kernel
        for axis in range(2):
            add_offsets(
                layer, tile, 2 * channel + axis, corners[axis],
                along[axis] * layer.axes[axis].dilation, points.positions[axis],
            )
        for i in range(TILE):
            points.rows[i] = i
        locate(points, &lattice, tile.windows.count, with_slopes)
        if layer.mask:
            apply_mask(layer, tile, channel, points)
        points += 1


cdef inline double first_tap(const Layer* layer, Py_ssize_t window) noexcept nogil:
    """Return the number of the pixel where a window starts, which may be far outside the map."""
    cdef const Axis* axes = &layer.axes[0]
    cdef double row = window // axes[1].count * axes[0].stride - axes[0].before
    return row * axes[1].size + (window % axes[1].count * axes[1].stride - axes[1].before)


cdef Upcoming likely_pixels(const Layer* layer, Tile tile, Py_ssize_t chunk) noexcept nogil:
    cdef Span channels = block_of(&layer.filters, chunk, 0).chunk
    cdef double width = layer.axes[1].size, pixel_bytes = channels.count * sizeof(stored)
    cdef double low = max(first_tap(layer, tile.windows.first) - USUAL_OFFSET * width, 0.0)
    cdef double high = first_tap(layer, tile.windows.first + tile.windows.count - 1)
    high = min(high + (extent(&layer.axes[0]) - 1 + USUAL_OFFSET) * width, <double>layer.pixels)
    if layer.channels_last or not 0 < (high - low) * pixel_bytes <= MOST_PREFETCHED:
        return Upcoming(0, 0)
    cdef Py_ssize_t start = (tile.image * layer.filters.channels + channels.first) * layer.pixels
    return Upcoming(
        <size_t>(layer.x + start) + <size_t>(low * pixel_bytes),
        <Py_ssize_t>((high - low) * pixel_bytes),
    )


cdef struct Lines:  # Where each channel of a chunk has its lines.
    Py_ssize_t[CHUNK] starts
    Py_ssize_t[CHUNK] panel_steps  # from NR windows to the next
    Py_ssize_t tap_step


cdef inline void find_lines(
    const Layer* layer, const Block* block, bint in_panels, Lines* lines
) noexcept nogil:
    cdef Py_ssize_t group, i, channel
    cdef Piece piece
    lines.tap_step = <Py_ssize_t>NR if in_panels else <Py_ssize_t>PITCH
    for group in range(block.groups.first, block.groups.first + block.groups.count):
        piece = piece_of(&layer.filters, block, group)
        for i in range(piece.channels.count):
            channel = piece.channels.first + i
            lines.starts[channel] = i * block.section.count * lines.tap_step
            lines.starts[channel] += piece.lines.first * (TILE if in_panels else PITCH)
            lines.panel_steps[channel] = NR * (piece.lines.count if in_panels else 1)


cdef inline void rows_to_lines(
    const real* rows, Py_ssize_t windows, const Lines* lines, Py_ssize_t channel, Py_ssize_t count,
    real* columns,
) noexcept nogil:
    """Transpose `count` channels, which are at most LANES."""
    cdef vec[LANES] square
    cdef Py_ssize_t[LANES] starts
    cdef Py_ssize_t panel, window
    cdef int i
    for i in range(LANES):
        starts[i] = lines.starts[channel + i] if i < count else 0
    for panel from 0 <= panel < windows by NR:
        for window from 0 <= window < min(windows - panel, <Py_ssize_t>NR) by LANES:
            for i in range(LANES):
                square[i] = load_reals(rows + (panel + window + i) * CHUNK + channel)
            transpose(square)
            for i in range(LANES):
                if i < count:
                    store_reals(columns + starts[i] + window, square[i])
        for i in range(LANES):
            starts[i] += lines.panel_steps[channel + i] if i < count else 0


cdef void sample_columns(
    const Layer* layer, Tile tile, const Block* block, Sampler* sampler, bint in_panels,
    real* columns,
) noexcept nogil:
    cdef Pixels pixels = chunk_pixels(layer, tile.image, block)
    cdef Py_ssize_t windows = tile.windows.count, channels = block.chunk.count, tap, channel
    cdef real* rows = sampler.rows
    cdef Lines lines
    find_lines(layer, block, in_panels, &lines)
    memset(rows + windows * CHUNK, 0, (whole_vectors(windows) - windows) * CHUNK * sizeof(real))
    for tap in range(block.section.count):
        interpolate(&sampler.points[tap], pixels, rows, CHUNK, False)
        for channel from 0 <= channel < channels by LANES:
            if channels - channel >= LANES:
                rows_to_lines(rows, windows, &lines, channel, LANES, columns)
            else:
                rows_to_lines(rows, windows, &lines, channel, channels - channel, columns)
        columns += lines.tap_step


cdef inline void square_to_rows(
    const real* lines, Py_ssize_t step, Py_ssize_t count, real* rows
) noexcept nogil:
    cdef vec[LANES] square
    cdef int i
    for i in range(LANES):
        square[i] = load_reals(lines + i * step) if i < count else splat(0)
    transpose(square)
    for i in range(LANES):
        store_reals(rows + i * CHUNK, square[i])


cdef void lines_to_rows(
    const real* columns, Tile tile, const Block* block, Py_ssize_t tap, Sampler* sampler
) noexcept nogil:
    cdef Py_ssize_t step = block.section.count * PITCH, channels = block.chunk.count
    cdef Py_ssize_t channel, window
    cdef const real* lines
    cdef real* rows
    for channel from 0 <= channel < channels by LANES:
        lines, rows = columns + channel * step + tap * PITCH, &sampler.rows[channel]
        for window from 0 <= window < tile.windows.count by LANES:
            if channels - channel >= LANES:
                square_to_rows(lines + window, step, LANES, rows + window * CHUNK)
            else:
                square_to_rows(lines + window, step, channels - channel, rows + window * CHUNK)
