"""From rotated boxes to blocks of points."""

# dtypes: arithmetic

from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT32_MAX, int32_t

from common.parallel cimport allocate, refuse, should_stop
from roi.boxes cimport Span
from runtime.abi cimport Call, Integers
from sampling.taps cimport (
    BILINEAR_TAPS, BLOCK, BORDER, Lattice, Taps, bilinear, drop_weightless, locate
)
from simd.vector cimport LANES, real

cdef enum:
    FEW_CELLS = 64  # Up to here, testing all of a bin's samples is quicker than clipping its rows.
    ROWS_BETWEEN_STOPS = 16


cdef RotatedBox* read_rotated_boxes(
    Call* call, const double* given, Py_ssize_t count, double scale, const Py_ssize_t* sizes,
    const Py_ssize_t* bins, Integers ratios,
) noexcept nogil:
    if sizes[0] * (sizes[1] + 2.0 * LANES) >= INT32_MAX - 8:
        refuse(call, "an image has too many pixels: the limit is about 2**31")
        return NULL
    cdef RotatedBox* boxes = <RotatedBox*>allocate(call, <double>count * sizeof(RotatedBox))
    cdef const double* row
    cdef double x, y, width, height
    cdef Py_ssize_t number
    for number in range(count if boxes else 0):
        row = given + 5 * number
        x, y, width, height = row[0] * scale, row[1] * scale, row[2] * scale, row[3] * scale
        if not is_sound_box(x, y, width, height, row[4]):
            refuse(call, "a box was changed during the call")
            return NULL
        set_centre(&boxes[number], x, y)
        set_angle(&boxes[number], row[4])
        boxes[number].down = rotated_side(height, bins[0], ratios.items[0])
        boxes[number].across = rotated_side(width, bins[1], ratios.items[1])
    return boxes


cdef Span columns_read(const RotatedBox* box, Py_ssize_t row, Py_ssize_t width) noexcept nogil:
    # A row is read from a pixel above or below it at most, so the box is widened by that much.
    cdef double u = fabs(box.across.start) + fabs(box.sine), down = row - box.y
    cdef double v = fabs(box.down.start) + fabs(box.cosine)
    cdef Interval offsets = Interval(-INFINITY, INFINITY)
    offsets = narrowed(offsets, -down * box.sine, box.cosine, Interval(-u, u))
    offsets = narrowed(offsets, down * box.cosine, box.sine, Interval(-v, v))
    cdef SampleRange columns = pixels_read(
        Interval(box.x + offsets.low, box.x + offsets.high), width
    )
    return Span(columns.first, columns.stop)


cdef void hand_over(const Sampler* sampler, Py_ssize_t points) noexcept nogil:
    cdef Taps* taps = sampler.taps
    cdef real share = <real>(1.0 / (sampler.box.down.cells * sampler.box.across.cells))
    cdef Lattice lattice = bilinear(sampler.height, sampler.row_pixels, BORDER)
    cdef double last = sampler.width - 1
    cdef Py_ssize_t tap, i
    for i in range(points):  # The lattice's border may lie beyond the map's.
        taps.positions[1][i] = min(taps.positions[1][i], last)
    locate(taps, &lattice, points, False)
    for tap in range(BILINEAR_TAPS):
        for i in range(points):
            taps.weights[tap][i] *= share
    drop_weightless(taps)
    sampler.take(sampler.taker, taps)


cdef inline Py_ssize_t add_point(
    const RotatedBox* box, const Window* window, double u, double v, Py_ssize_t row, Taps* taps,
    Py_ssize_t points,
) noexcept nogil:
    """Return the new number of points. One that is outside the window is overwritten later."""
    cdef double x = sample_x(box, u, v), y = sample_y(box, u, v)
    taps.positions[0][points], taps.positions[1][points] = y, x
    taps.rows[points] = <int32_t>row
    return points + in_window(window, x, y)


cdef Py_ssize_t add_large_bin(
    const Sampler* sampler, Py_ssize_t i, Py_ssize_t j, Py_ssize_t row, Py_ssize_t points
) noexcept nogil:
    """A huge box has millions of cells, so only those near the window are looked at."""
    cdef const RotatedBox* box = sampler.box
    cdef SampleRange rows = cells_of(&box.down, i, rows_near(box, &sampler.window)), columns
    cdef long long down, across
    cdef double v
    for down in range(rows.first, rows.stop):
        if down % ROWS_BETWEEN_STOPS == 0 and should_stop(sampler.call):
            return 0
        v = cell_offset(&box.down, i, down)
        columns = cells_of(&box.across, j, columns_in_row(box, &sampler.window, v))
        for across in range(columns.first, columns.stop):
            if points == BLOCK:
                hand_over(sampler, points)
                points = 0
            points = add_point(
                box, &sampler.window, cell_offset(&box.across, j, across), v, row, sampler.taps,
                points,
            )
    return points


cdef void sample_bins(const Sampler* sampler, Span bins) noexcept nogil:
    # Copies, because the compiler must assume that the stores change the originals.
    cdef RotatedBox box = sampler.box[0]
    cdef Window window = sampler.window
    cdef Taps* taps = sampler.taps
    cdef Py_ssize_t cells = box.down.cells * box.across.cells, points = 0, row, down, across
    cdef Py_ssize_t i = bins.start // box.across.bins, j = bins.start % box.across.bins
    cdef double v
    for row in range(bins.stop - bins.start if cells else 0):
        if cells > FEW_CELLS:
            points = add_large_bin(sampler, i, j, row, points)
        else:
            if points + cells > BLOCK:
                hand_over(sampler, points)
                points = 0
            for down in range(box.down.cells):
                v = cell_offset(&box.down, i, down)
                for across in range(box.across.cells):
                    points = add_point(
                        &box, &window, cell_offset(&box.across, j, across), v, row, taps, points
                    )
        j += 1
        if j == box.across.bins:
            i, j = i + 1, 0
    if points:
        hand_over(sampler, points)
