# Bricks, and the copies between them and a convolution's arrays.
#
# A brick is a range on each of four axes: the batch and three spatial ones, of which leading ones
# may have size 1. Its tile has the pixels in row-major order, each with its channels side by side.

cdef enum:
    AXES = 4
    # Reading a stretch of a row costs about a quarter as much, per pixel, as picking pixels out.
    ROW_WASTE = 4


cdef struct Map:  # An array of pixels.
    stored* data
    Py_ssize_t[AXES] sizes
    Py_ssize_t[AXES] strides
    Steps steps
    Py_ssize_t channels


cdef struct Brick:
    Py_ssize_t[AXES] first
    Py_ssize_t[AXES] count


cdef struct Filters:  # The weights, as `columns` by `depth` by taps for each group.
    stored* data
    Py_ssize_t groups
    Py_ssize_t columns  # the channels that they make
    Py_ssize_t depth  # the channels that they sum over
    Py_ssize_t taps
    Py_ssize_t group_step
    Py_ssize_t column_step
    Py_ssize_t depth_step
    Py_ssize_t tap_step
    Py_ssize_t width  # of a packed panel, which is [tap][depth][width]


cdef inline Py_ssize_t product_of(const Py_ssize_t* sizes) noexcept nogil:
    return sizes[0] * sizes[1] * sizes[2] * sizes[3]


cdef inline Py_ssize_t pitch_for(Py_ssize_t channels) noexcept nogil:
    """Few channels are packed tight. Many are kept off powers of two, which share cache sets."""
    if channels <= LANES:
        return channels
    return whole_vectors(channels) + (LANES if whole_vectors(channels) % 64 == 0 else 0)


cdef Py_ssize_t cut_bricks(
    const Map* map, Py_ssize_t pixels, Py_ssize_t unit, Py_ssize_t* extents
) noexcept nogil:
    """Choose even bricks of about `pixels`, in whole `unit`s of rows and columns. Counts them."""
    cdef Py_ssize_t count = 1, units, step
    cdef int axis
    pixels = max(pixels // (unit * unit), 1)
    for axis in reversed(range(AXES)):
        step = unit if axis >= 2 else 1
        units = ceil_divide(map.sizes[axis], step)
        units = ceil_divide(units, ceil_divide(units, max(pixels, 1)))
        extents[axis] = units * step
        pixels //= units
        count *= ceil_divide(map.sizes[axis], extents[axis])
    return count


cdef Brick brick_at(const Map* map, const Py_ssize_t* extents, Py_ssize_t number) noexcept nogil:
    cdef Brick brick
    cdef Py_ssize_t across
    cdef int axis
    for axis in reversed(range(AXES)):
        across = ceil_divide(map.sizes[axis], extents[axis])
        brick.first[axis] = number % across * extents[axis]
        brick.count[axis] = min(extents[axis], map.sizes[axis] - brick.first[axis])
        number //= across
    return brick


cdef inline Py_ssize_t offset_of(const Map* map, const Brick* brick) noexcept nogil:
    return (
        brick.first[0] * map.strides[0] + brick.first[1] * map.strides[1]
        + brick.first[2] * map.strides[2] + brick.first[3] * map.strides[3]
    )


cdef Py_ssize_t list_offsets(
    const Py_ssize_t* counts, const Py_ssize_t* steps, Py_ssize_t start, Py_ssize_t* offsets,
    Py_ssize_t spacing,
) noexcept nogil:
    """Write the offsets of a four-axis grid, `spacing` apart. Returns how many there are."""
    cdef Py_ssize_t count = 0, n, d, h, w
    for n in range(counts[0]):
        for d in range(counts[1]):
            for h in range(counts[2]):
                for w in range(counts[3]):
                    offsets[count * spacing] = (
                        start + n * steps[0] + d * steps[1] + h * steps[2] + w * steps[3]
                    )
                    count += 1
    return count


cdef void pack_row(
    const Map* map, const stored* row, const Sweep* sweep, Py_ssize_t channels, real* tile,
    Py_ssize_t pitch,
) noexcept nogil:
    cdef Py_ssize_t place = 0, column, run
    while place < sweep.length:
        column = source_of(sweep, place)
        run = 1 if sweep.gathered else sweep.length - place
        if 0 <= column < map.sizes[3]:
            run = min(run, map.sizes[3] - column)
            pack_run(row + column * map.strides[3], map.steps, channels, run, tile, pitch)
        else:
            run = min(run, -column) if column < 0 else run
            memset(tile, 0, run * pitch * sizeof(real))
        place += run
        tile += run * pitch


cdef void pack_source(
    const Map* map, const Sweep* sweeps, Py_ssize_t first_channel, Py_ssize_t channels, real* tile,
    Py_ssize_t pitch,
) noexcept nogil:
    """Fill the tile that some sweeps read, with zeros for the padding."""
    cdef const stored* start = map.data + first_channel * map.steps.channel
    cdef Py_ssize_t n, d, h, image, slab, row, offset
    for n in range(sweeps[0].length):
        image = source_of(&sweeps[0], n)
        for d in range(sweeps[1].length):
            slab = source_of(&sweeps[1], d)
            for h in range(sweeps[2].length):
                row = source_of(&sweeps[2], h)
                if 0 <= slab < map.sizes[1] and 0 <= row < map.sizes[2]:
                    offset = image * map.strides[0] + slab * map.strides[1] + row * map.strides[2]
                    pack_row(map, start + offset, &sweeps[3], channels, tile, pitch)
                else:
                    memset(tile, 0, sweeps[3].length * pitch * sizeof(real))
                tile += sweeps[3].length * pitch


cdef void copy_brick(
    const Map* map, const Brick* brick, Py_ssize_t first_channel, Py_ssize_t channels, real* tile,
    Py_ssize_t pitch, bint to_tile,
) noexcept nogil:
    cdef Py_ssize_t rows = brick.count[2], run = brick.count[3], n, d, h
    cdef stored* corner = map.data + offset_of(map, brick) + first_channel * map.steps.channel
    cdef stored* pixel
    if run == map.sizes[3]:  # Whole rows follow each other in memory.
        rows, run = 1, run * rows
    for n in range(brick.count[0]):
        for d in range(brick.count[1]):
            for h in range(rows):
                pixel = corner + n * map.strides[0] + d * map.strides[1] + h * map.strides[2]
                if to_tile:
                    pack_run(pixel, map.steps, channels, run, tile, pitch)
                else:
                    unpack_run(tile, pitch, channels, run, pixel, map.steps)
                tile += run * pitch


cdef inline Py_ssize_t panel_count(const Filters* filters) noexcept nogil:
    """In each group."""
    return ceil_divide(filters.columns, filters.width)


cdef inline Py_ssize_t panel_columns(const Filters* filters, Py_ssize_t panel) noexcept nogil:
    """Panels are numbered over all groups."""
    return min(filters.width, filters.columns - panel % panel_count(filters) * filters.width)


cdef void copy_filters(
    const Filters* filters, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t count, real* packed,
    Py_ssize_t tap_pitch, bint to_packed,
) noexcept nogil:
    """Copy `count` depths of a panel from `first` on. `packed` is the first one's first tap."""
    cdef stored* start = filters.data + (
        panel // panel_count(filters) * filters.group_step + first * filters.depth_step
        + panel % panel_count(filters) * filters.width * filters.column_step
    )
    # A run goes along whichever of the taps and the depth is contiguous.
    cdef bint by_taps = filters.tap_step == 1 and filters.taps > 1
    cdef Steps steps = Steps(filters.column_step, 1 if by_taps else filters.depth_step)
    cdef Py_ssize_t columns = panel_columns(filters, panel), column, _
    cdef Py_ssize_t length = filters.taps if by_taps else count
    cdef Py_ssize_t pitch = tap_pitch if by_taps else filters.width
    cdef size_t ahead = count * filters.depth_step * sizeof(stored)
    for _ in range(count if by_taps else filters.taps):
        # Runs are too short and far apart for the processor to see the next depths coming.
        for column in range(columns if steps.channel > 1 else 0):
            prefetch(<size_t>(start + column * steps.channel) + ahead)
        if to_packed:
            pack_run(start, steps, columns, length, packed, pitch)
        else:
            unpack_run(packed, pitch, columns, length, start, steps)
        start += filters.depth_step if by_taps else filters.tap_step
        packed += filters.width if by_taps else tap_pitch


cdef Map map_of(cnp.ndarray array, bint channels_last, bint flatten) except *:
    """`flatten` runs the spatial axes together into one."""
    cdef int rank = array.ndim - 2, axis
    cdef Py_ssize_t pixels = 1
    cdef Map map
    map.data, map.channels = elements_of(array), array.shape[rank + 1 if channels_last else 1]
    map.sizes = [array.shape[0], 1, 1, 1]
    for axis in range(rank):
        map.sizes[3 if flatten else AXES - rank + axis] *= array.shape[axis + 2 - channels_last]
    map.steps = steps_of(map.channels, map.sizes[1] * map.sizes[2] * map.sizes[3], channels_last)
    for axis in reversed(range(1, AXES)):
        map.strides[axis] = pixels * map.steps.pixel
        pixels *= map.sizes[axis]
    map.strides[0] = pixels * map.channels
    return map


cdef int fill_axes(
    Axis* axes, const Map* elements, const Map* windows, tuple kernel, tuple window
) except -1:
    """`window` is (stride, padding, dilation). The axes before the kernel's get windows of 1."""
    cdef int axis, given
    stride, padding, dilation = window
    for axis in range(AXES):
        axes[axis] = Axis(elements.sizes[axis], windows.sizes[axis], 1, 1, 0, 0, 1)
        given = axis - (AXES - len(kernel))
        if given >= 0:
            axes[axis].kernel, axes[axis].stride = kernel[given], stride[given]
            axes[axis].before, axes[axis].after = padding[given]
            axes[axis].dilation = dilation[given]
    return 0
