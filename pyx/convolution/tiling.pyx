"""Cutting a result into buffers, and packing what each reads and writes."""

from libc.string cimport memcpy, memset

from common.pack cimport pack, unpack
from convolution.geometry cimport AXES, FeatureMap, Slice, source_of
from simd.storage cimport STORES_REALS, stored, to_real
from simd.vector cimport ceil_divide, real


cdef Py_ssize_t cut_tiles(
    const FeatureMap* map, Py_ssize_t pixels, Py_ssize_t unit, Py_ssize_t* extents
) noexcept nogil:
    """Choose even tiles of about `pixels`, in whole `unit`s of rows and columns. Counts them."""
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


cdef Tile tile_at(
    const FeatureMap* map, const Py_ssize_t* extents, Py_ssize_t number
) noexcept nogil:
    cdef Tile tile
    cdef Py_ssize_t across
    cdef int axis
    for axis in reversed(range(AXES)):
        across = ceil_divide(map.sizes[axis], extents[axis])
        tile.first[axis] = number % across * extents[axis]
        tile.count[axis] = min(extents[axis], map.sizes[axis] - tile.first[axis])
        number //= across
    return tile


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


cdef inline void interleave_colours(
    const stored* source, Py_ssize_t step, Py_ssize_t pixels, real* buffer
) noexcept nogil:
    """Pack three planes tight, which is faster than transposing squares that are mostly empty."""
    cdef Py_ssize_t i
    for i in range(pixels):
        buffer[3 * i] = to_real(source[i])
        buffer[3 * i + 1] = to_real(source[step + i])
        buffer[3 * i + 2] = to_real(source[2 * step + i])


cdef void pack_row(
    const FeatureMap* map, const stored* row, const Slice* slice, Py_ssize_t channels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil:
    cdef Py_ssize_t place = 0, column, run
    cdef bint is_tight = STORES_REALS and map.steps.channel == 1 and (
        map.steps.pixel == channels == pitch
    )
    while place < slice.length:
        column = source_of(slice, place)
        run = 1 if slice.gathered else slice.length - place
        if 0 <= column < map.sizes[3]:
            run = min(run, map.sizes[3] - column)
            if is_tight:
                memcpy(buffer, row + column * pitch, run * pitch * sizeof(real))
            elif STORES_REALS and channels == pitch == 3 and map.steps.pixel == 1:
                interleave_colours(row + column, map.steps.channel, run, buffer)
            else:
                pack(row + column * map.strides[3], map.steps, channels, run, buffer, pitch)
        else:
            run = min(run, -column) if column < 0 else run
            memset(buffer, 0, run * pitch * sizeof(real))
        place += run
        buffer += run * pitch


cdef void pack_source(
    const FeatureMap* map, const Slice* slices, Py_ssize_t first_channel, Py_ssize_t channels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil:
    """Fill the buffer that some slices read, with zeros for the padding."""
    cdef const stored* start = map.data + first_channel * map.steps.channel
    cdef Py_ssize_t n, d, h, image, slab, row, offset
    for n in range(slices[0].length):
        image = source_of(&slices[0], n)
        for d in range(slices[1].length):
            slab = source_of(&slices[1], d)
            for h in range(slices[2].length):
                row = source_of(&slices[2], h)
                if 0 <= slab < map.sizes[1] and 0 <= row < map.sizes[2]:
                    offset = image * map.strides[0] + slab * map.strides[1] + row * map.strides[2]
                    pack_row(map, start + offset, &slices[3], channels, buffer, pitch)
                else:
                    memset(buffer, 0, slices[3].length * pitch * sizeof(real))
                buffer += slices[3].length * pitch


cdef void copy_tile(
    const FeatureMap* map, const Tile* tile, Py_ssize_t first_channel, Py_ssize_t channels,
    real* buffer, Py_ssize_t pitch, bint to_buffer,
) noexcept nogil:
    cdef Py_ssize_t rows = tile.count[2], run = tile.count[3], n, d, h
    cdef stored* corner = map.data + offset_of(map, tile) + first_channel * map.steps.channel
    cdef stored* pixel
    if run == map.sizes[3]:  # Whole rows follow each other in memory.
        rows, run = 1, run * rows
    for n in range(tile.count[0]):
        for d in range(tile.count[1]):
            for h in range(rows):
                pixel = corner + n * map.strides[0] + d * map.strides[1] + h * map.strides[2]
                if to_buffer:
                    pack(pixel, map.steps, channels, run, buffer, pitch)
                else:
                    unpack(buffer, pitch, channels, run, pixel, map.steps)
                buffer += run * pitch
