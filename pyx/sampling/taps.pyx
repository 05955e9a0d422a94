"""Points' taps, with points in the lanes: each loop here is one that the compiler vectorises."""
# dtypes: arithmetic

from libc.math cimport floor, rint
from libc.stdint cimport int32_t

from simd.vector cimport LANES, load_reals, multiply_add, real, splat, store_reals, vec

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


cdef inline void linear_axis(Taps* taps, int axis, int size, double margin) noexcept nogil:
    cdef Py_ssize_t i
    cdef double position, cell, last = size - 1 + margin
    cdef real fault
    cdef int32_t lost
    for i in range(padded(taps.points)):
        fault = poison(taps.positions[axis][i])
        position = clamp(taps.positions[axis][i], -margin, last)
        cell, lost = floor(position), -<int32_t>(fault != 0)
        taps.axis_indices[axis][0][i] = on_axis(<int32_t>cell, size) | lost
        taps.axis_indices[axis][1][i] = on_axis(<int32_t>cell + 1, size) | lost
        taps.axis_weights[axis][0][i] = <real>(cell + 1 - position) + fault
        taps.axis_weights[axis][1][i] = <real>(position - cell) + fault


cdef inline void linear_slopes(Taps* taps, int axis, int size, double margin) noexcept nogil:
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


cdef inline void combine_axes(Taps* taps, const Lattice* lattice, int rank) noexcept nogil:
    """A tap's weight is the product of its axes', and it is outside if it is on any axis."""
    cdef Py_ssize_t i, tap
    cdef int axis
    cdef int[MOST_AXES] along
    cdef unsigned[MOST_AXES] sizes
    cdef const int32_t* indices[MOST_AXES]
    cdef int32_t index, signs
    cdef unsigned pixel
    cdef vec weight
    for tap in range(taps.count):
        for axis in range(rank):
            along[axis], sizes[axis] = tap_along(taps, tap, axis), lattice.sizes[axis]
            indices[axis] = taps.axis_indices[axis][along[axis]]
        for i in range(padded(taps.points)):
            pixel, signs = 0, 0
            for axis in range(rank):
                index = indices[axis][i]
                pixel, signs = pixel * sizes[axis] + <unsigned>index, signs | index
            taps.pixels[tap][i] = <int32_t>pixel | signs >> 31
        for i from 0 <= i < padded(taps.points) by LANES:
            weight = load_reals(&taps.axis_weights[0][along[0]][i])
            for axis in range(1, rank):
                weight = weight * load_reals(&taps.axis_weights[axis][along[axis]][i])
            store_reals(&taps.weights[tap][i], weight)


cdef inline int tap_along(const Taps* taps, int tap, int axis) noexcept nogil:
    """Taps are numbered in C order. A filter of 1, 2 or 4 taps takes 0, 1 or 2 of the bits."""
    return tap >> (taps.filter >> 1) * (taps.rank - 1 - axis) & taps.filter - 1


cdef void locate(
    Taps* taps, const Lattice* lattice, Py_ssize_t points, bint with_slopes
) noexcept nogil:
    cdef int axis, size
    cdef double margin = MARGIN if lattice.padding == ZEROS else 0
    taps.points, taps.rank, taps.filter, taps.count = points, lattice.rank, lattice.filter, 1
    taps.width = lattice.sizes[lattice.rank - 1]
    for axis in range(lattice.rank):
        size = lattice.sizes[axis]
        taps.count *= lattice.filter
        if lattice.filter == NEAREST:
            nearest_axis(taps, axis, size, margin)
        elif lattice.filter == CUBIC:
            cubic_axis(taps, axis, size, lattice.padding)
        else:
            linear_axis(taps, axis, size, margin)
            if with_slopes:
                linear_slopes(taps, axis, size, margin)
    if lattice.rank == 2:
        combine_axes(taps, lattice, 2)
    else:
        combine_axes(taps, lattice, 3)


cdef void differentiate(
    const Taps* taps, const Products* products, int axis, real* gradients
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int tap, other, along
    cdef const real* factors[MOST_AXES]
    cdef vec factor, total
    for tap in range(taps.count):
        for other in range(taps.rank):
            along = tap_along(taps, tap, other)
            if other == axis:
                factors[other] = taps.axis_slopes[other][along]
            else:
                factors[other] = taps.axis_weights[other][along]
        for i from 0 <= i < taps.points by LANES:
            factor = load_reals(factors[0] + i) * load_reals(factors[1] + i)
            if taps.rank == 3:
                factor = factor * load_reals(factors[2] + i)
            total = load_reals(gradients + i) if tap else splat(0)
            total = multiply_add(factor, load_reals(&products.of[tap][i]), total)
            store_reals(gradients + i, total)
