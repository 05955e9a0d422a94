# From points to taps: the pixels that each point reads, and their weights.
#
# An op fills in the positions of a block of points and calls `locate`. It then hands the block to
# interpolate.pxd, planes.pxd or scatter.pxd. Positions are doubles, so that a weight is right to a
# rounding of its own on a map of any size.

from libc.stdint cimport int32_t

from simd.vector cimport real, vec

cdef enum:
    BLOCK = 128  # points, whose bilinear taps take an eighth of the L1 cache
    MOST_AXES = 3
    WIDEST = 4  # taps along an axis
    MOST_TAPS = 16
    BILINEAR_TAPS = 4
    OUTSIDE = -1  # In place of a pixel's number. It reads as 0, and takes no gradient.
    NO_AXIS = -1

cdef enum:  # Filters, by their taps along an axis. The cubic one is for two axes.
    NEAREST = 1
    LINEAR = 2
    CUBIC = 4

cdef enum:  # What lies beyond the map. Only the cubic filter tells the last three apart.
    ZEROS
    BORDER
    MIRROR_AT_EDGES  # For this and the next, positions must have been folded into the map.
    MIRROR_AT_CENTRES


cdef struct Lattice:  # A map's pixels, which number less than 2^31 - 15, and how to read them.
    int rank  # 2 or 3
    int[MOST_AXES] sizes  # outermost first
    int filter
    int padding


cdef struct Taps:
    # The op fills these. Pixel centres are at whole positions, and any double will do.
    double[MOST_AXES][BLOCK] positions  # outermost axis first
    int32_t[BLOCK] rows  # The row of results, or of their gradients, that each point belongs to.

    # `locate` fills the rest. A point that is not finite has NaN weights, all OUTSIDE.
    int32_t[MOST_TAPS][BLOCK] pixels
    real[MOST_TAPS][BLOCK] weights
    int32_t[MOST_AXES][WIDEST][BLOCK] axis_indices
    real[MOST_AXES][WIDEST][BLOCK] axis_weights
    real[MOST_AXES][WIDEST][BLOCK] axis_slopes
    Py_ssize_t points
    int count  # of each point's taps
    Lattice lattice
    vec alignment  # Unused, but for keeping every vector above within a cache line.


cdef struct Products:  # For each tap, the dot product of its pixel with its point's row.
    real[MOST_TAPS][BLOCK] of
    vec alignment


cdef inline Lattice bilinear(Py_ssize_t height, Py_ssize_t width, int padding) noexcept nogil:
    cdef Lattice lattice
    lattice.rank, lattice.filter, lattice.padding = 2, LINEAR, padding
    lattice.sizes[0], lattice.sizes[1], lattice.sizes[2] = height, width, 1
    return lattice


cdef inline int tap_along(const Taps* taps, int tap, int axis) noexcept nogil:
    """Taps are numbered in C order. A filter of 1, 2 or 4 taps takes 0, 1 or 2 of the bits."""
    cdef int width = taps.lattice.filter
    return tap >> (width >> 1) * (taps.lattice.rank - 1 - axis) & width - 1


cdef inline Py_ssize_t prefetch_distance(const Taps* taps) noexcept nogil:
    """Return how many pixels on from a point's last tap a smooth grid will soon read. Processors do
    not foresee that, as its rows cut across the map's."""
    return 2 * <Py_ssize_t>taps.lattice.sizes[taps.lattice.rank - 1]


cdef inline void scale_weights(Taps* taps, const real* factors) noexcept nogil:
    """Multiply each point's weights by its factor, such as a mask. `differentiate` ignores that."""
    cdef Py_ssize_t tap, i
    for tap in range(taps.count):
        for i in range(taps.points):
            taps.weights[tap][i] *= factors[i]


cdef inline void drop_weightless(Taps* taps) noexcept nogil:
    """Leave untouched the pixels whose weight is 0, so that a NaN there does not spread."""
    cdef Py_ssize_t tap, i
    for tap in range(taps.count):
        for i in range(taps.points):
            taps.pixels[tap][i] = OUTSIDE if taps.weights[tap][i] == 0 else taps.pixels[tap][i]


# Work out the taps of the first `points` positions. `with_slopes` prepares for `differentiate`.
cdef extern void locate(
    Taps* taps, const Lattice* lattice, Py_ssize_t points, bint with_slopes
) noexcept nogil

# Fill `gradients`, of BLOCK reals, with the gradient of each point's position along an axis; or,
# for NO_AXIS, with that of its factor.
cdef extern void differentiate(
    const Taps* taps, const Products* products, int axis, real* gradients
) noexcept nogil
