# A convolution over part of one axis, and the tile of the source that it reads.
#
# The adjoint of a strided convolution splits into phases: the results that are a stride apart meet
# the same taps, and are an unstrided convolution of their own. So a sweep serves both directions.

from vectors cimport ceil_divide
from windows cimport Axis, holder_spacing


cdef struct Sweep:
    # Result n of `count`, at tap t of `taps`, reads origin + n * stride + t * dilation.
    Py_ssize_t count
    Py_ssize_t taps
    Py_ssize_t origin
    Py_ssize_t stride
    Py_ssize_t dilation
    # Tap t is the kernel's first_tap + t * tap_step.
    Py_ssize_t first_tap
    Py_ssize_t tap_step
    # The tile holds the whole stretch of the source, padding included; or, where most of that would
    # go unread, each result's taps in turn. Then its size cannot grow with a stride or a dilation.
    bint gathered
    Py_ssize_t length


cdef inline Sweep with_tile(Sweep sweep, Py_ssize_t waste) noexcept nogil:
    """Lay out the tile, which may be `waste` times as long as what is read of it."""
    cdef Py_ssize_t whole = (sweep.count - 1) * sweep.stride + (sweep.taps - 1) * sweep.dilation + 1
    sweep.gathered = whole > waste * sweep.count * sweep.taps
    sweep.length = sweep.count * sweep.taps if sweep.gathered or sweep.taps == 0 else whole
    return sweep


cdef inline Sweep forward_sweep(
    const Axis* axis, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """The windows from `first` on."""
    cdef Py_ssize_t origin = first * axis.stride - axis.before
    return Sweep(count, axis.kernel, origin, axis.stride, axis.dilation, 0, 1, 0, 0)


cdef inline Sweep adjoint_sweep(const Axis* axis, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """The elements first, first + stride, ... before `stop`. It may have no taps."""
    cdef Py_ssize_t spacing = holder_spacing(axis), padded = first + axis.before
    cdef Py_ssize_t period = axis.stride // (axis.dilation // spacing), last = axis.kernel - 1
    while last >= 0 and (padded - last * axis.dilation) % axis.stride:
        last -= 1
    return Sweep(
        ceil_divide(stop - first, axis.stride), last // period + 1 if last >= 0 else 0,
        (padded - last * axis.dilation) // axis.stride, 1, spacing, last, -period, 0, 0,
    )


cdef inline Py_ssize_t result_step(const Sweep* sweep) noexcept nogil:
    """In the tile, from one result's first tap to the next one's."""
    return sweep.taps if sweep.gathered else sweep.stride


cdef inline Py_ssize_t tap_step(const Sweep* sweep) noexcept nogil:
    return 1 if sweep.gathered else sweep.dilation


cdef inline Py_ssize_t source_of(const Sweep* sweep, Py_ssize_t place) noexcept nogil:
    """The position in the source, or in its padding, that a place in the tile holds."""
    if not sweep.gathered:
        return sweep.origin + place
    return sweep.origin + place // sweep.taps * sweep.stride + place % sweep.taps * sweep.dilation
