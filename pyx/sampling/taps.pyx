"""Points' taps, with points in the lanes. The compiler vectorises the plain loops."""
# dtypes: arithmetic

from libc.math cimport floor, rint
from libc.stdint cimport INT32_MAX, int32_t

from sampling.lanes cimport (
    clamp_doubles, floor_doubles, lanes_from, reals_from, splat_double, unsigned_lane, uvec
)
from simd.vector cimport (
    LANES, PIECES, both, choose_lane, doubles, ivec, load_indices, load_reals, mask,
    multiply_add, real, splat, splat_lane, store_indices_some, store_reals, vec, within,
)

cdef enum:
    STRIDE = 16  # Loops run on to a multiple of this many points, and so need no remainder.
    MARGIN = 3  # pixels beyond the map, from where on no filter's result changes


cdef inline Py_ssize_t padded(Py_ssize_t points) noexcept nogil:
    return (points + STRIDE - 1) & -STRIDE


cdef inline double clamp(double position, double low, double high) noexcept nogil:
    """NaN gives `low`."""
    position = position if position > low else low
    return position if position < high else high


cdef inline int32_t on_axis(int32_t index, int32_t size) noexcept nogil:
    return index if <unsigned>index < <unsigned>size else <int32_t>OUTSIDE


cdef inline real poison(double position) noexcept nogil:
    """Return 0 for a finite position, and otherwise NaN."""
    return <real>(position - position)


cdef inline void nearest_axis(Taps* taps, int axis, int size, double margin) noexcept nogil:
    cdef Py_ssize_t i
    cdef double position, last = size - 1 + margin
    cdef real fault
    cdef int32_t index
    for i in range(padded(taps.points)):
        position = taps.positions[axis][i]
        fault, index = poison(position), <int32_t>rint(clamp(position, -margin, last))
        taps.axis_indices[axis][0][i] = on_axis(index, size) | -<int32_t>(fault != 0)
        taps.axis_weights[axis][0][i] = <real>1 + fault
        taps.axis_slopes[axis][0][i] = fault


cdef struct LinearAxis:  # The two taps of a vector of points.
    uvec cell  # Far off the map, sums of these wrap round.
    uvec[2] outside  # OUTSIDE or 0
    vec[2] weights


cdef inline LinearAxis linear_axis(const double* positions, int size, bint clamps) noexcept nogil:
    """A position that is not finite ends as NaN weights, in a cell far off the map."""
    cdef doubles[PIECES] cells, before, after
    cdef doubles position
    cdef uvec index
    cdef LinearAxis axis
    cdef unsigned_lane last = size - 1, sign_bit = 8 * sizeof(unsigned_lane) - 1
    cdef int piece, side
    for piece in range(PIECES):
        position = (<const doubles*>positions)[piece]
        if clamps:
            position = clamp_doubles(position, 0, size - 1) + (position - position)
        cells[piece] = floor_doubles(position)
        before[piece] = position - cells[piece]
        after[piece] = splat_double(1) - before[piece]
    axis.cell = <uvec>lanes_from(cells)
    axis.weights[0], axis.weights[1] = reals_from(after), reals_from(before)
    for side in range(2):
        index = axis.cell + <unsigned_lane>side
        axis.outside[side] = -((index | (last - index)) >> sign_bit)
    return axis


cdef inline void linear_taps(Taps* taps, int rank, bint with_slopes) noexcept nogil:
    """The usual filter has all its steps in one loop, with nothing stored between them."""
    cdef Lattice own = taps.lattice
    cdef bint clamps = own.padding != ZEROS
    cdef int axis, tap, side
    cdef Py_ssize_t i, points = padded(taps.points)
    cdef LinearAxis[MOST_AXES] axes
    cdef uvec corner, outside
    cdef unsigned_lane offset
    cdef vec weight
    for i from 0 <= i < points by LANES:
        for axis in range(rank):
            axes[axis] = linear_axis(&taps.positions[axis][i], own.sizes[axis], clamps)
            for side in range(2 if with_slopes else 0):
                store_reals(&taps.axis_weights[axis][side][i], axes[axis].weights[side])
        corner = axes[0].cell
        for axis in range(1, rank):
            corner = corner * <unsigned_lane>own.sizes[axis] + axes[axis].cell
        for tap in range(1 << rank):
            offset = side = tap >> rank - 1
            weight, outside = axes[0].weights[side], axes[0].outside[side]
            for axis in range(1, rank):
                side = tap >> rank - 1 - axis & 1
                offset = offset * own.sizes[axis] + side
                weight = weight * axes[axis].weights[side]
                outside = outside | axes[axis].outside[side]
            store_reals(&taps.weights[tap][i], weight)
            store_indices_some(&taps.pixels[tap][i], <ivec>((corner + offset) | outside), LANES)


cdef inline void linear_slopes(Taps* taps, int axis, int size, double margin) noexcept nogil:
    """A position that has been clamped does not move."""
    cdef Py_ssize_t i
    cdef double position, moves, last = size - 1 + margin
    for i in range(padded(taps.points)):
        position = taps.positions[axis][i]
        moves = (1.0 if (position > -margin) & (position < last) else 0.0) + (position - position)
        taps.axis_slopes[axis][0][i] = -<real>moves
        taps.axis_slopes[axis][1][i] = <real>moves


cdef inline void cubic_side(
    Taps* taps, int axis, int inner, int outer, Py_ssize_t i, real near, real far, real sign
) noexcept nogil:
    """Keys' filter with a = -3/4, for the taps at distances `near` and `near + 1` on one side.
    `far` is `1 - near`. The polynomials are factored, so that a small weight is accurate too."""
    taps.axis_weights[axis][inner][i] = far * (<real>1 + near * (<real>1 - <real>1.25 * near))
    taps.axis_weights[axis][outer][i] = <real>-0.75 * near * far * far
    taps.axis_slopes[axis][inner][i] = sign * near * (<real>3.75 * near - <real>4.5)
    taps.axis_slopes[axis][outer][i] = sign * far * (<real>2.25 * near - <real>0.75)


cdef inline void cubic_axis(Taps* taps, int axis, int size, int padding) noexcept nogil:
    cdef Py_ssize_t i, tap
    cdef double position, cell
    cdef real fault, before, after
    cdef int32_t index, last = size - 1, gap = padding == MIRROR_AT_EDGES
    cdef int32_t[BLOCK] cells
    for i in range(padded(taps.points)):
        fault = poison(taps.positions[axis][i])
        position = clamp(taps.positions[axis][i], -<double>MARGIN, <double>last + <double>MARGIN)
        cell = floor(position)
        before, after = <real>(position - cell) + fault, <real>(cell + 1 - position) + fault
        cells[i] = <int32_t>cell
        cubic_side(taps, axis, 1, 0, i, before, after, 1)
        cubic_side(taps, axis, 2, 3, i, after, before, -1)
    for tap in range(CUBIC):
        for i in range(padded(taps.points)):
            index = cells[i] + <int32_t>tap - 1
            if padding >= MIRROR_AT_EDGES:
                index = -gap - index if index < 0 else index
                index = last + gap - (index - last) if index > last else index
            index = on_axis(index, size) if padding == ZEROS else min(max(index, 0), last)
            fault = taps.axis_weights[axis][0][i]
            taps.axis_indices[axis][tap][i] = index | -<int32_t>(fault != fault)


cdef inline void combine_axes(Taps* taps) noexcept nogil:
    """A tap's weight is the product of its axes', and it is outside if it is on any axis."""
    cdef Py_ssize_t i
    cdef int tap, axis, along
    cdef ivec size, index, pixel
    cdef vec weight
    cdef mask inside
    for tap in range(taps.count):
        for axis in range(taps.lattice.rank):
            along, size = tap_along(taps, tap, axis), splat_lane(taps.lattice.sizes[axis])
            for i from 0 <= i < padded(taps.points) by LANES:
                pixel = load_indices(&taps.pixels[tap][i]) if axis else splat_lane(0)
                weight = load_reals(&taps.weights[tap][i]) if axis else splat(1)
                index = load_indices(&taps.axis_indices[axis][along][i])
                inside = both(within(index, size), within(pixel, splat_lane(INT32_MAX)))
                pixel = choose_lane(inside, pixel * size + index, splat_lane(OUTSIDE))
                store_indices_some(&taps.pixels[tap][i], pixel, LANES)
                weight = weight * load_reals(&taps.axis_weights[axis][along][i])
                store_reals(&taps.weights[tap][i], weight)


cdef void locate(
    Taps* taps, const Lattice* lattice, Py_ssize_t points, bint with_slopes
) noexcept nogil:
    cdef int axis, size
    cdef double margin = MARGIN if lattice.padding == ZEROS else 0
    taps.points, taps.lattice, taps.count = points, lattice[0], 1
    for axis in range(lattice.rank):
        size = lattice.sizes[axis]
        taps.count *= lattice.filter
        if lattice.filter == NEAREST:
            nearest_axis(taps, axis, size, margin)
        elif lattice.filter == CUBIC:
            cubic_axis(taps, axis, size, lattice.padding)
        elif with_slopes:
            linear_slopes(taps, axis, size, margin)
    if lattice.filter == LINEAR and lattice.rank == 2:
        linear_taps(taps, 2, with_slopes)
    elif lattice.filter == LINEAR:
        linear_taps(taps, 3, with_slopes)
    else:
        combine_axes(taps)


cdef void differentiate(
    const Taps* taps, const Products* products, int axis, real* gradients
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int tap, other, along
    cdef const real* factors[MOST_AXES]
    cdef vec factor, total
    for tap in range(taps.count):
        for other in range(taps.lattice.rank):
            along = tap_along(taps, tap, other)
            if other == axis:
                factors[other] = taps.axis_slopes[other][along]
            else:
                factors[other] = taps.axis_weights[other][along]
        for i from 0 <= i < taps.points by LANES:
            factor = load_reals(factors[0] + i) * load_reals(factors[1] + i)
            if taps.lattice.rank == 3:
                factor = factor * load_reals(factors[2] + i)
            total = load_reals(gradients + i) if tap else splat(0)
            total = multiply_add(factor, load_reals(&products.of[tap][i]), total)
            store_reals(gradients + i, total)
