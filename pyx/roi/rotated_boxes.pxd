# Rotated align's samples, gathered into blocks of points for the interpolation of sampling/.

from roi.boxes cimport Span
from runtime.abi cimport Call, Integers
from sampling.taps cimport Taps


cdef extern from * nogil:
    """
    #include <math.h>
    #include "common/formulas.h"
    #include "formulas/rotated_align.h"
    """
    ctypedef struct Interval:
        double low, high

    ctypedef struct Window:
        Interval x, y

    ctypedef struct SampleRange:
        long long first, stop

    ctypedef struct RotatedSide:
        double start
        long long bins, cells

    ctypedef struct RotatedBox:
        double x, y, cosine, sine
        RotatedSide down, across

    bint is_sound_box(double x, double y, double width, double height, double degrees)
    void set_angle(RotatedBox* box, double degrees)
    void set_centre(RotatedBox* box, double x, double y)
    RotatedSide rotated_side(double length, long long bins, long long ratio)
    double cell_offset(const RotatedSide* side, long long bin, long long cell)
    double sample_x(const RotatedBox* box, double u, double v)
    double sample_y(const RotatedBox* box, double u, double v)
    Window window_around(double top, double left, double rows, double columns)
    int in_window(const Window* window, double x, double y)
    Interval narrowed(Interval range, double origin, double slope, Interval bounds)
    SampleRange rows_near(const RotatedBox* box, const Window* window)
    SampleRange columns_in_row(const RotatedBox* box, const Window* window, double v)
    SampleRange cells_of(const RotatedSide* side, long long bin, SampleRange samples)
    SampleRange pixels_read(Interval positions, long long size)
    Window bounds_of(const RotatedBox* box)


cdef struct Sampler:
    Call* call
    const RotatedBox* box
    Window window  # Samples outside it are left out.
    Py_ssize_t height, width  # of the map
    Py_ssize_t row_pixels  # from one row to the next, in the taps' numbering
    Taps* taps
    # Is given each block once it has been located. A point's row is its bin, from the first that
    # was asked for, and its weights are those of the bin's mean.
    void (*take)(void* taker, Taps* taps) noexcept nogil
    void* taker


# Make boxes of rows of cx, cy, w, h and degrees, for maps and a result of these shapes. The
# shapes start at their height. Returns NULL if the call has stopped.
cdef extern RotatedBox* read_rotated_boxes(
    Call* call, const double* given, Py_ssize_t count, double scale, const Py_ssize_t* sizes,
    const Py_ssize_t* bins, Integers ratios,
) noexcept nogil

# Hand over the samples of some bins, in row-major order of the bins and of each one's cells.
cdef extern void sample_bins(const Sampler* sampler, Span bins) noexcept nogil

# Return the columns of a row of the map that a box can read.
cdef extern Span columns_read(
    const RotatedBox* box, Py_ssize_t row, Py_ssize_t width
) noexcept nogil


cdef inline Span rows_read(const RotatedBox* box, const Py_ssize_t* sizes) noexcept nogil:
    cdef Window bounds = bounds_of(box)
    cdef SampleRange rows = pixels_read(bounds.y, sizes[0])
    if box.down.cells and box.across.cells and pixels_read(bounds.x, sizes[1]).stop:
        return Span(rows.first, rows.stop)
    return Span(0, 0)
