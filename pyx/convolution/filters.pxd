# A convolution's weights, and the panels of them that the GEMM takes as B.

from simd.storage cimport stored
from simd.vector cimport ceil_divide, real

cdef enum:
    FILTER_BATCH = 16  # Depths of a panel that are packed, or transformed, together.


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


cdef struct Taps:  # Some depths of a panel's filters, packed.
    const real* first
    Py_ssize_t step  # from one tap to the next


cdef inline Py_ssize_t panel_count(const Filters* filters) noexcept nogil:
    """In each group."""
    return ceil_divide(filters.columns, filters.width)


cdef inline Py_ssize_t panel_columns(const Filters* filters, Py_ssize_t panel) noexcept nogil:
    """Panels are numbered over all groups."""
    return min(filters.width, filters.columns - panel % panel_count(filters) * filters.width)


cdef extern void copy_filters(
    const Filters* filters, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t count, real* packed,
    Py_ssize_t tap_pitch, bint to_packed,
) noexcept nogil
