# Window geometry: which elements a window holds, and which windows hold an element.

from runtime.abi cimport Integers
from simd.vector cimport ceil_divide


cdef struct Axis:
    Py_ssize_t size  # elements
    Py_ssize_t count  # windows
    Py_ssize_t kernel
    Py_ssize_t stride
    Py_ssize_t before
    Py_ssize_t after
    Py_ssize_t dilation


cdef struct Run:  # `count` positions from `first` on, evenly spaced.
    Py_ssize_t first
    Py_ssize_t count


cdef inline Axis axis_of(
    Py_ssize_t size, Py_ssize_t count, Py_ssize_t kernel, Integers stride, Integers padding,
    Integers dilation, int number,
) noexcept nogil:
    """Describe one spatial axis, from an op's normalised options. `dilation` may be left out."""
    return Axis(
        size, count, kernel, stride.items[number], padding.items[2 * number],
        padding.items[2 * number + 1], dilation.items[number] if dilation.count else 1,
    )


cdef inline Py_ssize_t extent(const Axis* axis) noexcept nogil:
    return (axis.kernel - 1) * axis.dilation + 1


cdef inline Run taps_between(
    const Axis* axis, Py_ssize_t window, Py_ssize_t low, Py_ssize_t high
) noexcept nogil:
    """A window's taps in [low, high), of which it has at least one. They are `dilation` apart."""
    cdef Py_ssize_t start = window * axis.stride - axis.before
    cdef Py_ssize_t skipped = 0, reached = axis.kernel
    if start < low:
        skipped = ceil_divide(low - start, axis.dilation)
    if start + extent(axis) > high:
        reached = ceil_divide(high - start, axis.dilation)
    return Run(start + skipped * axis.dilation, reached - skipped)


cdef inline Py_ssize_t holder_spacing(const Axis* axis) noexcept nogil:
    """How far apart the windows that hold one element are: dilation / gcd(dilation, stride)."""
    cdef Py_ssize_t a = axis.dilation, b = axis.stride
    while b:
        a, b = b, a % b
    return axis.dilation // a


cdef inline Run holders(const Axis* axis, Py_ssize_t position) noexcept nogil:
    """The windows that hold an element. Undilated, `first` grows by 0 or 1 with the position."""
    cdef Py_ssize_t padded = position + axis.before, miss
    cdef Py_ssize_t last = min(padded // axis.stride, axis.count - 1)
    cdef Py_ssize_t first = min(
        ceil_divide(max(padded - extent(axis) + 1, 0), axis.stride), last + 1
    )
    if axis.dilation == 1:
        return Run(first, last + 1 - first)
    while first <= last:
        miss = (padded - first * axis.stride) % axis.dilation
        if miss == 0:
            return Run(first, (last - first) // holder_spacing(axis) + 1)
        first += ceil_divide(miss, axis.stride)
    return Run(0, 0)
