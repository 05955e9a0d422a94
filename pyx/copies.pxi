# One copy of each of the long inline functions of tiles.pxd, for a family that calls them often.

from tiles cimport Steps, pack, unpack


cdef void pack_run(
    const stored* source, Steps steps, Py_ssize_t channels, Py_ssize_t pixels,
    real* tile, Py_ssize_t pitch,
) noexcept nogil:
    pack(source, steps, channels, pixels, tile, pitch)


cdef void unpack_run(
    const real* tile, Py_ssize_t pitch, Py_ssize_t channels, Py_ssize_t pixels,
    stored* target, Steps steps,
) noexcept nogil:
    unpack(tile, pitch, channels, pixels, target, steps)
