# The primitives of storage.h, which convert between an array's elements and reals.

from simd.vector cimport real, vec


cdef extern from "simd/storage.h" nogil:
    enum:
        STORES_REALS  # Whether elements are reals already, as the 16-bit types' are not.

    ctypedef double stored

    real to_real(stored value)
    stored to_stored(real value)

    # The *_some forms touch only the first `count` elements, and load zeros into the other lanes.
    vec load(const stored* source)
    vec load_some(const stored* source, Py_ssize_t count)
    void store(stored* target, vec values)
    void store_some(stored* target, vec values, Py_ssize_t count)
