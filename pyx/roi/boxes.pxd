# Box geometry: from one side of a box to the pixels and weights of its samples. It runs in doubles,
# in the reference's order of operations, so that the two agree on every sample.

from libc.float cimport FLT_MIN
from libc.math cimport ceil, round

from simd.vector cimport ceil_divide, real


cdef struct Grid:  # What all boxes have in common along one axis.
    Py_ssize_t size  # of the map
    Py_ssize_t bins
    Py_ssize_t ratio  # samples per bin; 0 for adaptive
    bint interpolates  # align, as against pool
    bint adjusted  # align's `aligned`, or pool's `inclusive`


cdef struct Side:
    double start
    double length
    Py_ssize_t cells  # align's samples per bin, on the map or off it


cdef struct Tap:  # A sample along one axis. Pool's have one pixel, `low`.
    Py_ssize_t low
    Py_ssize_t high
    real low_weight
    real high_weight


cdef struct Taps:  # A side's samples on the map. Bin i has taps[starts[i]:starts[i + 1]].
    Tap* taps
    Py_ssize_t* starts


cdef inline Side side_of(const Grid* grid, double start, double end) noexcept nogil:
    """Make a side of its scaled ends."""
    if not grid.interpolates:
        return Side(round(start), max(round(end) - round(start) + grid.adjusted, 1.0), 0)
    cdef Side side = Side(start, max(end - start, 1.0), grid.ratio)
    if grid.adjusted:
        side.start = start - 0.5
        side.length = (end - 0.5) - side.start
    if grid.ratio == 0:
        side.cells = <Py_ssize_t>max(ceil(side.length / grid.bins), 0.0)
    return side


cdef inline double most_taps(const Grid* grid) noexcept nogil:
    """Bound the taps of any side. Adaptive samples are one to a bin, or over half a pixel apart."""
    if grid.ratio:
        return <double>grid.bins * grid.ratio
    return 2.0 * (grid.bins + grid.size + 4)


cdef inline double cell_centre(
    double origin, double width, Py_ssize_t cell, Py_ssize_t cells
) noexcept nogil:
    return origin + (cell + 0.5) * width / cells


cdef inline Py_ssize_t first_cell_near_map(
    double origin, double width, Py_ssize_t cells
) noexcept nogil:
    """Bisect, because a huge box has millions of cells before the map."""
    cdef Py_ssize_t low = 0, high = cells, middle
    while low < high:
        middle = (low + high) // 2
        if cell_centre(origin, width, middle, cells) < -1:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Tap tap_at(double position, Py_ssize_t size) noexcept nogil:
    position = min(max(position, 0.0), size - 1.0)
    cdef Py_ssize_t low = <Py_ssize_t>position
    cdef double fraction = position - low
    # No weight may be 0, or round to it: that would turn an infinity into NaN.
    if fraction == 0:
        return Tap(low, low, 0.5, 0.5)
    return Tap(low, low + 1, <real>(1 - fraction), <real>max(fraction, <double>FLT_MIN))


cdef inline Py_ssize_t trace_samples(
    const Grid* grid, const Side* side, Taps* out
) noexcept nogil:
    cdef double width = side.length / grid.bins, origin, position
    cdef Py_ssize_t number, cell, first, count = 0
    for number in range(grid.bins):
        out.starts[number] = count
        origin = side.start + number * width
        first = first_cell_near_map(origin, width, side.cells) if origin < -1 and width > 0 else 0
        for cell in range(first, side.cells):
            position = cell_centre(origin, width, cell, side.cells)
            if position > grid.size and width > 0:
                break
            if -1 <= position <= grid.size and grid.size > 0:
                out.taps[count] = tap_at(position, grid.size)
                count += 1
    return count


cdef inline Py_ssize_t trace_pixels(const Grid* grid, const Side* side, Taps* out) noexcept nogil:
    cdef Py_ssize_t start = <Py_ssize_t>side.start, length = <Py_ssize_t>side.length
    cdef Py_ssize_t number, pixel, count = 0
    for number in range(grid.bins):
        out.starts[number] = count
        for pixel in range(
            max(start + number * length // grid.bins, 0),
            min(start + ceil_divide((number + 1) * length, grid.bins), grid.size),
        ):
            out.taps[count] = Tap(pixel, pixel, 1, 0)
            count += 1
    return count


cdef inline Py_ssize_t trace(const Grid* grid, const Side* side, Taps* out) noexcept nogil:
    """Fill in a side's taps, and return how many it has."""
    out.starts[grid.bins] = (
        trace_samples(grid, side, out) if grid.interpolates else trace_pixels(grid, side, out)
    )
    return out.starts[grid.bins]
