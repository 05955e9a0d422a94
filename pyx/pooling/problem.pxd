# One pooling, or its adjoint, as each of the family's methods is given it.

from common.windows cimport Axis, taps_between
from runtime.abi cimport Call
from simd.storage cimport stored


cdef enum Kind:
    MAXIMUM
    INDEXED_MAXIMUM
    SUM  # of a window's elements, over a divisor if there is one
    SPREAD  # the sum of the windows that hold an element, each over its divisor if there is one


cdef enum Divisor:
    NO_DIVISOR
    REAL_ELEMENTS
    WITH_PADDING


cdef struct Problem:
    Call* call
    int threads
    Kind kind
    Divisor divisor
    const stored* source  # The elements; for SPREAD, the windows.
    stored* target
    Py_ssize_t planes
    Py_ssize_t channels  # that lie side by side in each plane; 1 for channels-first
    int rank
    const Axis* axes


cdef inline Py_ssize_t divisor_along(
    const Axis* axis, Divisor divisor, Py_ssize_t window
) noexcept nogil:
    """Return one axis's factor of a window's divisor."""
    if divisor == WITH_PADDING:
        return taps_between(axis, window, -axis.before, axis.size + axis.after).count
    return taps_between(axis, window, 0, axis.size).count
