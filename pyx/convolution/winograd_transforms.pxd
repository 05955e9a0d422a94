# The transforms of Winograd's F(4x4, 3x3). Patches and filters are evaluated as polynomials at 0,
# +-NEAR, +-FAR and infinity on each axis, multiplied there, and interpolated back. These points
# lose fewer bits than 1 and 2 do.

from convolution.job cimport BLOCK, POINTS
from simd.vector cimport LANES, load_reals, multiply_add, real, splat, store_reals, vec


cdef extern from *:
    """
    #define NEAR 0.75
    #define FAR 1.5
    """
    const double NEAR, FAR


cdef inline vec scaled_plus(vec value, double factor, vec rest) noexcept nogil:
    return multiply_add(value, splat(<real>factor), rest)


cdef inline void evaluate_pair(const vec* d, double at, double other, vec* out) noexcept nogil:
    cdef vec even = scaled_plus(d[2], -other * other, d[4])
    cdef vec odd = scaled_plus(d[1], -other * other, d[3])
    out[0], out[1] = scaled_plus(odd, at, even), scaled_plus(odd, -at, even)


cdef inline void input_transform(const vec* d, vec* out) noexcept nogil:
    cdef double product = NEAR * NEAR * FAR * FAR, total = NEAR * NEAR + FAR * FAR
    out[0] = scaled_plus(d[0], product, scaled_plus(d[2], -total, d[4]))
    evaluate_pair(d, NEAR, FAR, out + 1)
    evaluate_pair(d, FAR, NEAR, out + 3)
    out[5] = scaled_plus(d[1], product, scaled_plus(d[3], -total, d[5]))


cdef inline double position_of(int point) noexcept nogil:
    """For any point but the first and the last, at which a filter is just its first or last tap."""
    return (NEAR if point <= 2 else FAR) * (1 if point % 2 else -1)


cdef inline vec filter_at(vec first, vec second, vec third, double at) noexcept nogil:
    return scaled_plus(second, at, scaled_plus(third, at * at, first))


cdef inline void filter_transform(const vec* g, vec* out) noexcept nogil:
    out[0], out[5] = g[0], g[2]
    out[1], out[2] = filter_at(g[0], g[1], g[2], NEAR), filter_at(g[0], g[1], g[2], -NEAR)
    out[3], out[4] = filter_at(g[0], g[1], g[2], FAR), filter_at(g[0], g[1], g[2], -FAR)


cdef inline void output_transform(const vec* m, vec* out) noexcept nogil:
    """It has all of the interpolation's divisors, which leaves the filters' transform cheap."""
    cdef double near = 1 / (2 * NEAR * NEAR * (NEAR * NEAR - FAR * FAR))
    cdef double far = 1 / (2 * FAR * FAR * (FAR * FAR - NEAR * NEAR))
    cdef vec near_sum = (m[1] + m[2]) * splat(<real>near), far_sum = m[3] + m[4]
    cdef vec near_gap = (m[1] - m[2]) * splat(<real>(near * NEAR)), far_gap = m[3] - m[4]
    out[0] = scaled_plus(far_sum, far, scaled_plus(m[0], 1 / (NEAR * NEAR * FAR * FAR), near_sum))
    out[1] = scaled_plus(far_gap, far * FAR, near_gap)
    out[2] = scaled_plus(far_sum, far * FAR * FAR, near_sum * splat(<real>(NEAR * NEAR)))
    out[3] = scaled_plus(near_gap, NEAR * NEAR, scaled_plus(far_gap, far * FAR * FAR * FAR, m[5]))


cdef inline void transform_filter_columns(
    const real* taps, Py_ssize_t step, Py_ssize_t count, int first, int second, real* transformed,
    Py_ssize_t point_step,
) noexcept nogil:
    """Make two of the six columns of points, for a run of `count` filters.

    More would not fit in the registers. Callers pass the columns as constants.
    """
    cdef vec[POINTS] across, left_points, right_points
    cdef vec[3] line, left, right
    cdef Py_ssize_t at
    cdef int i, j
    for at from 0 <= at < count by LANES:
        for i in range(3):
            for j in range(3):
                line[j] = load_reals(taps + (3 * i + j) * step + at)
            filter_transform(line, across)
            left[i], right[i] = across[first], across[second]
        filter_transform(left, left_points)
        for i in range(POINTS):
            store_reals(transformed + (i * POINTS + first) * point_step + at, left_points[i])
        filter_transform(right, right_points)
        for i in range(POINTS):
            store_reals(transformed + (i * POINTS + second) * point_step + at, right_points[i])


cdef inline void filters_to_winograd_domain(
    const real* taps, Py_ssize_t step, Py_ssize_t count, real* transformed, Py_ssize_t point_step
) noexcept nogil:
    transform_filter_columns(taps, step, count, 1, 2, transformed, point_step)
    transform_filter_columns(taps, step, count, 3, 4, transformed, point_step)
    transform_filter_columns(taps, step, count, 0, 5, transformed, point_step)


cdef inline void patch_to_winograd_domain(
    const real* patch, Py_ssize_t row_step, Py_ssize_t step, real* transformed,
    Py_ssize_t point_step,
) noexcept nogil:
    cdef vec[POINTS][POINTS] across
    cdef vec[POINTS] line, out
    cdef int i, j
    for i in range(POINTS):
        for j in range(POINTS):
            line[j] = load_reals(patch + i * row_step + j * step)
        input_transform(line, across[i])
    for j in range(POINTS):
        for i in range(POINTS):
            line[i] = across[i][j]
        input_transform(line, out)
        for i in range(POINTS):
            store_reals(transformed + (i * POINTS + j) * point_step, out[i])


cdef inline vec from_winograd_domain(
    const real* transformed, Py_ssize_t point_step, vec bias, real* block, Py_ssize_t row_step,
    Py_ssize_t step, Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    """Write the part of a block that is in its tile. Returns the sum of all the block."""
    cdef vec[POINTS][BLOCK] across
    cdef vec[POINTS] line
    cdef vec[BLOCK] out
    cdef vec total = splat(0)
    cdef int i, j
    for i in range(POINTS):
        for j in range(POINTS):
            line[j] = load_reals(transformed + (i * POINTS + j) * point_step)
        output_transform(line, across[i])
    for j in range(BLOCK):
        for i in range(POINTS):
            line[i] = across[i][j]
        output_transform(line, out)
        total += (out[0] + out[1]) + (out[2] + out[3])
        for i in range(BLOCK):
            if i < rows and j < columns:
                store_reals(block + i * row_step + j * step, out[i] + bias)
    return total
