# Box geometry: from one side of a box to the pixels and weights of its samples. It runs in doubles,
# in the reference's order of operations, so that the two agree on every sample.

from libc.float cimport FLT_MIN
from libc.math cimport ceil, fabs, round

from simd.vector cimport ceil_divide, real


cdef struct Span:  # [start, stop)
    Py_ssize_t start
    Py_ssize_t stop


cdef struct Grid:  # What all boxes have in common along one axis.
    Py_ssize_t size  # of the map
    Py_ssize_t bins
    Py_ssize_t ratio  # samples per bin; 0 for adaptive
    bint interpolates  # align, as against pool
    bint adjusted  # align's `aligned`, or pool's `inclusive`
    bint maximum  # as against an average


cdef struct Side:
    double start
    double length
    Py_ssize_t cells  # align's samples per bin, on the map or off it


cdef struct Tap:  # Along one axis, a sample of max align. Other ops' taps have one pixel, `low`.
    Py_ssize_t low
    Py_ssize_t high
    real low_weight
    real high_weight


cdef struct Taps:  # Some of a side's bins, of which number i has taps[starts[i]:starts[i + 1]].
    Tap* taps
    Py_ssize_t* starts
    Py_ssize_t bins
    Span pixels  # that they read


cdef struct Run:  # One bin's taps along one axis.
    const Tap* taps
    Py_ssize_t count


cdef inline Run run_of(const Taps* taps, Py_ssize_t bin) noexcept nogil:
    return Run(taps.taps + taps.starts[bin], taps.starts[bin + 1] - taps.starts[bin])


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


cdef inline double most_taps(const Grid* grid, double bins) noexcept nogil:
    """Bound the taps of so many neighbouring bins of any side."""
    if grid.ratio:
        return bins * (grid.ratio if grid.maximum else min(2 * grid.ratio, grid.size))
    # Adaptive samples are one to a bin, or over half a pixel apart.
    return 3 * bins + 2.0 * (grid.size + 4)


cdef inline double taps_per_bin(const Grid* grid, const Side* side) noexcept nogil:
    """Estimate the taps of a side's fullest bin."""
    if grid.ratio and grid.maximum:
        return grid.ratio
    return min(fabs(side.length) / grid.bins, <double>grid.size) + 2


cdef inline Py_ssize_t bins_per_pixel(
    const Grid* grid, const Side* side, Py_ssize_t bins
) noexcept nogil:
    """Bound how many of a side's `bins` read one pixel, which is read from a pixel away at most."""
    cdef double width = fabs(side.length) / grid.bins
    return bins if width * bins <= 2 else min(<Py_ssize_t>(2 / width) + 2, bins)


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


cdef inline Tap tap_at(Py_ssize_t low, double fraction) noexcept nogil:
    # No weight may be 0, or round to it: that would turn an infinity into NaN.
    if fraction == 0:
        return Tap(low, low, 0.5, 0.5)
    return Tap(low, low + 1, <real>(1 - fraction), <real>max(fraction, <double>FLT_MIN))


cdef struct Merger:  # The two pixels that a bin's latest sample lies between, and their weights.
    Py_ssize_t low
    double low_weight
    double high_weight


cdef inline Tap* add_pixel(
    Tap* tap, Py_ssize_t pixel, double weight, Py_ssize_t cells
) noexcept nogil:
    if weight == 0:
        return tap
    tap[0] = Tap(pixel, pixel, <real>max(weight / cells, <double>FLT_MIN), 0)
    return tap + 1


cdef inline Tap* advance(
    Merger* merger, Py_ssize_t low, Py_ssize_t cells, Tap* tap
) noexcept nogil:
    """Move on to a later pixel, making taps of those that are left behind."""
    tap = add_pixel(tap, merger.low, merger.low_weight, cells)
    if low == merger.low + 1:
        merger[0] = Merger(low, merger.high_weight, 0)
        return tap
    tap = add_pixel(tap, merger.low + 1, merger.high_weight, cells)
    merger[0] = Merger(low, 0, 0)
    return tap


cdef inline Tap* trace_samples(
    const Grid* grid, const Side* side, Py_ssize_t number, Tap* tap, bint merges
) noexcept nogil:
    """Write the taps of one of align's bins, and return their end.

    An average is separable, so it `merges` the samples into one weight for each pixel. Its sums
    are then no longer than the bin has pixels, however many samples there are.
    """
    cdef double width = side.length / grid.bins, origin = side.start + number * width, position
    cdef Py_ssize_t cells = side.cells if grid.size else 0, cell, low
    cdef Py_ssize_t first = 0
    cdef bint reverses = merges and width < 0
    cdef Merger merger = Merger(-2, 0, 0)
    if origin < -1 and width > 0:
        first = first_cell_near_map(origin, width, cells)
    for cell in range(first, cells):
        position = cell_centre(origin, width, cells - 1 - cell if reverses else cell, cells)
        if position > grid.size and width > 0:
            break
        if not -1 <= position <= grid.size:
            continue
        position = min(max(position, 0.0), grid.size - 1.0)
        low = <Py_ssize_t>position
        if merges:
            if low != merger.low:
                tap = advance(&merger, low, cells, tap)
            merger.low_weight += 1 - (position - low)
            merger.high_weight += position - low
        else:
            tap[0] = tap_at(low, position - low)
            tap += 1
    return advance(&merger, grid.size + 1, cells, tap) if merges else tap


cdef inline Tap* trace_pixels(
    const Grid* grid, const Side* side, Py_ssize_t number, Tap* tap
) noexcept nogil:
    """Write the taps of one of pool's bins, and return their end."""
    cdef Py_ssize_t start = <Py_ssize_t>side.start, length = <Py_ssize_t>side.length, pixel
    for pixel in range(
        max(start + number * length // grid.bins, 0),
        min(start + ceil_divide((number + 1) * length, grid.bins), grid.size),
    ):
        tap[0] = Tap(pixel, pixel, 1, 0)
        tap += 1
    return tap


cdef inline Py_ssize_t trace(
    const Grid* grid, const Side* side, Span bins, Taps* out
) noexcept nogil:
    """Fill in the taps of some of a side's bins, and return how many they have."""
    cdef Tap* tap = out.taps
    cdef Py_ssize_t number
    out.bins, out.starts[0] = bins.stop - bins.start, 0
    for number in range(bins.start, bins.stop):
        if not grid.interpolates:
            tap = trace_pixels(grid, side, number, tap)
        elif grid.maximum:
            tap = trace_samples(grid, side, number, tap, False)
        else:
            tap = trace_samples(grid, side, number, tap, True)
        out.starts[number - bins.start + 1] = tap - out.taps
    return tap - out.taps


cdef inline void cover(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Widen a span, which is (0, 0) while it is empty."""
    cdef bint empty = span.start == span.stop
    span.start = start if empty else min(span.start, start)
    span.stop = max(span.stop, stop)
