# cython: freethreading_compatible=True
"""Describes the usual call, of NumPy arrays and plain options, for the cache of plans.

Between two kernels the interpreter's code and data have left the processor's caches, and
in Python this would then take a twentieth of a small network's time.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.string cimport memcpy


cdef extern from *:
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL

cdef enum:
    MOST_BYTES = 1024

cnp.import_array()


cdef struct Buffer:
    Py_ssize_t size
    char[MOST_BYTES] data


# Each of these returns whether it could describe its value, and found room to.


cdef bint put(Buffer* buffer, const void* data, Py_ssize_t size) noexcept:
    if size > MOST_BYTES - buffer.size:
        return False
    if size:
        memcpy(&buffer.data[buffer.size], data, size)
    buffer.size += size
    return True


cdef bint put_tagged(Buffer* buffer, char tag, long long number) noexcept:
    return put(buffer, &tag, 1) and put(buffer, &number, sizeof(number))


cdef bint put_option(Buffer* buffer, value) except -1:
    """Equal bytes mean equal types too: 1, 1.0 and True all differ, as do 0.0 and -0.0."""
    cdef const char* text
    cdef Py_ssize_t size
    cdef long long integer
    cdef double number
    cdef int overflow
    if value is None or type(value) is bool:
        return put(buffer, b"N" if value is None else b"T" if value else b"F", 1)
    if type(value) is int:
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put_tagged(buffer, b"i", integer)
    if type(value) is float:
        number = value
        return put(buffer, b"f", 1) and put(buffer, &number, sizeof(number))
    if type(value) is str:
        try:
            text = PyUnicode_AsUTF8AndSize(value, &size)
        except UnicodeEncodeError:
            return False
        return put_tagged(buffer, b"s", size) and put(buffer, text, size)
    if type(value) is not tuple or not put_tagged(buffer, b"(", len(<tuple>value)):
        return False
    for item in <tuple>value:
        if not put_option(buffer, item):
            return False
    return True


cdef bint put_array(Buffer* kinds, Buffer* shapes, value) noexcept:
    if value is None:
        return put(kinds, b"N", 1)
    if not cnp.PyArray_CheckExact(value):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef int rank = cnp.PyArray_NDIM(array), number = cnp.PyArray_TYPE(array)
    cdef Py_ssize_t size = rank * sizeof(cnp.npy_intp)
    # A number says all about one of NumPy's numeric dtypes, or a registered one such as bfloat16.
    if number < 0 or not (cnp.PyTypeNum_ISNUMBER(number) or cnp.PyTypeNum_ISUSERDEF(number)):
        return False
    return (
        cnp.PyArray_ISNOTSWAPPED(array)
        and put_tagged(kinds, b"d", number)
        and put_tagged(kinds, b"a", cnp.PyArray_FLAGS(array))
        and put(shapes, &rank, sizeof(rank))
        and put(shapes, cnp.PyArray_DIMS(array), size)
        and (cnp.PyArray_IS_C_CONTIGUOUS(array) or put(shapes, cnp.PyArray_STRIDES(array), size))
    )


def describe(arrays, dict options not None):
    """Return bytes for all but a call's shapes and strides, and a tuple for those; or None."""
    cdef Buffer kinds, shapes
    kinds.size = shapes.size = 0
    for array in arrays:
        if not put_array(&kinds, &shapes, array):
            return None
    for name, value in options.items():
        if not (type(name) is str and put_option(&kinds, name) and put_option(&kinds, value)):
            return None
    return (
        PyBytes_FromStringAndSize(kinds.data, kinds.size),
        (PyBytes_FromStringAndSize(shapes.data, shapes.size),),
    )
