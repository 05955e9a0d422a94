# Arrays of coordinates, which keep a dtype of their own: float32, float64, or the library's.

from runtime.abi cimport AnyArray
from simd.storage cimport stored, to_real, to_stored
from simd.vector cimport real


cdef inline double bounded(double coordinate) noexcept nogil:
    """Keep a finite coordinate from overflowing when it is scaled. Any other becomes NaN."""
    cdef double farthest = 2.0 ** 64, within = coordinate if coordinate < farthest else farthest
    return (within if within > -farthest else -farthest) + (coordinate - coordinate)


cdef inline double coordinate_at(AnyArray array, Py_ssize_t index) noexcept nogil:
    if array.item_size == sizeof(float):
        return (<const float*>array.data)[index]
    if array.item_size == sizeof(double):
        return bounded((<const double*>array.data)[index])
    return to_real((<const stored*>array.data)[index])


cdef inline void set_coordinate(AnyArray array, Py_ssize_t index, real value) noexcept nogil:
    if array.item_size == sizeof(float):
        (<float*>array.data)[index] = value
    elif array.item_size == sizeof(double):
        (<double*>array.data)[index] = value
    else:
        (<stored*>array.data)[index] = to_stored(value)


cdef inline AnyArray of_floats(AnyArray array) noexcept nogil:
    """Return a float32 array as it is, but so that the compiler knows what it holds."""
    array.item_size = sizeof(float)
    return array
