# A convolution's geometry: its arrays, and the slice of an axis that some of its results read.
#
# Every array has four axes besides its channels: the batch and three spatial ones, of which leading
# ones may have size 1.
#
# The adjoint of a strided convolution splits into phases: the results that are a stride apart meet
# the same taps, and are an unstrided convolution of their own. So a slice serves both directions.

from common.pack cimport Steps, steps_of
from common.windows cimport Axis, axis_of, holder_spacing
from runtime.abi cimport Array, Integers
from simd.storage cimport stored
from simd.vector cimport ceil_divide

cdef enum:
    AXES = 4


cdef struct FeatureMap:  # An array of pixels.
    stored* data
    Py_ssize_t[AXES] sizes
    Py_ssize_t[AXES] strides
    Steps steps
    Py_ssize_t channels


cdef inline Py_ssize_t product_of(const Py_ssize_t* sizes) noexcept nogil:
    return sizes[0] * sizes[1] * sizes[2] * sizes[3]


cdef inline FeatureMap map_of(Array array, bint channels_last, bint flatten) noexcept nogil:
    """`flatten` runs the spatial axes together into one."""
    cdef int rank = array.ndim - 2, axis
    cdef Py_ssize_t pixels = 1
    cdef FeatureMap map
    map.data = <stored*>array.data
    map.channels = array.shape[rank + 1 if channels_last else 1]
    map.sizes = [array.shape[0], 1, 1, 1]
    for axis in range(rank):
        map.sizes[3 if flatten else AXES - rank + axis] *= array.shape[axis + 2 - channels_last]
    map.steps = steps_of(map.channels, map.sizes[1] * map.sizes[2] * map.sizes[3], channels_last)
    for axis in reversed(range(1, AXES)):
        map.strides[axis] = pixels * map.steps.pixel
        pixels *= map.sizes[axis]
    map.strides[0] = pixels * map.channels
    return map


cdef inline void fill_axes(
    Axis* axes, const FeatureMap* elements, const FeatureMap* windows, const Py_ssize_t* kernel,
    Integers stride, Integers padding, Integers dilation,
) noexcept nogil:
    """The axes before the spatial ones that there are get windows of 1."""
    cdef int axis, given
    for axis in range(AXES):
        axes[axis] = Axis(elements.sizes[axis], windows.sizes[axis], 1, 1, 0, 0, 1)
        given = axis - (AXES - stride.count)
        if given >= 0:
            axes[axis] = axis_of(
                elements.sizes[axis], windows.sizes[axis], kernel[given], stride, padding, dilation,
                given,
            )


cdef struct Slice:
    # Result n of `count`, at tap t of `taps`, reads origin + n * stride + t * dilation.
    Py_ssize_t count
    Py_ssize_t taps
    Py_ssize_t origin
    Py_ssize_t stride
    Py_ssize_t dilation
    # Tap t is the kernel's first_tap + t * tap_step.
    Py_ssize_t first_tap
    Py_ssize_t tap_step
    # The buffer holds the whole stretch of the source, padding included; or, where most of that
    # would go unread, each result's taps in turn. Then its size cannot grow with a stride or a
    # dilation.
    bint gathered
    Py_ssize_t length


cdef inline Slice with_buffer(Slice slice, Py_ssize_t waste) noexcept nogil:
    """Lay out the buffer, which may be `waste` times as long as what is read of it."""
    cdef Py_ssize_t whole = (slice.count - 1) * slice.stride + (slice.taps - 1) * slice.dilation + 1
    slice.gathered = whole > waste * slice.count * slice.taps
    slice.length = slice.count * slice.taps if slice.gathered or slice.taps == 0 else whole
    return slice


cdef inline Slice forward_slice(
    const Axis* axis, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """The windows from `first` on."""
    cdef Py_ssize_t origin = first * axis.stride - axis.before
    return Slice(count, axis.kernel, origin, axis.stride, axis.dilation, 0, 1, 0, 0)


cdef inline Slice adjoint_slice(const Axis* axis, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """The elements first, first + stride, ... before `stop`. It may have no taps."""
    cdef Py_ssize_t spacing = holder_spacing(axis), padded = first + axis.before
    cdef Py_ssize_t period = axis.stride // (axis.dilation // spacing), last = axis.kernel - 1
    while last >= 0 and (padded - last * axis.dilation) % axis.stride:
        last -= 1
    return Slice(
        ceil_divide(stop - first, axis.stride), last // period + 1 if last >= 0 else 0,
        (padded - last * axis.dilation) // axis.stride, 1, spacing, last, -period, 0, 0,
    )


cdef inline Py_ssize_t result_step(const Slice* slice) noexcept nogil:
    """In the buffer, from one result's first tap to the next one's."""
    return slice.taps if slice.gathered else slice.stride


cdef inline Py_ssize_t tap_step(const Slice* slice) noexcept nogil:
    return 1 if slice.gathered else slice.dilation


cdef inline Py_ssize_t source_of(const Slice* slice, Py_ssize_t place) noexcept nogil:
    """The position in the source, or in its padding, that a place in the buffer holds."""
    if not slice.gathered:
        return slice.origin + place
    return slice.origin + place // slice.taps * slice.stride + place % slice.taps * slice.dilation
