# What passes between the run-time and the kernels.
#
# An entry point is a `cdef public void` function whose first parameter is a `Call*`. Python calls
# it by its name, with the other parameters by position or by keyword. Those can be of the types
# below, or:
#
#   Py_ssize_t, int, bint, double   a Python number
#   const char*                     a str
#   any other pointer               the data of an array whose elements have that size, or None
#   any other struct                a tuple of ints and floats, as its long longs and doubles

from libc.stdint cimport int64_t


cdef extern from "runtime/abi.h" nogil:
    ctypedef struct Array:  # C-contiguous, aligned, and of the library's dtype
        void* data  # NULL for None
        const Py_ssize_t* shape  # Read it before `run_tasks`, during which Python can change it.
        Py_ssize_t ndim, size, item_size
    ctypedef Array IndexArray  # of int32 or int64
    ctypedef Array AnyArray  # of any dtype

    ctypedef struct Arrays:  # A list of arrays of any dtype
        const Array* items
        Py_ssize_t count

    ctypedef struct Integers:  # A tuple, whose nested tuples are flattened. None is an empty one.
        const int64_t* items
        Py_ssize_t count

    ctypedef struct Numbers:  # Likewise
        const double* items
        Py_ssize_t count

    # Does items [first, last) of a job. What it writes must not depend on how items are divided.
    ctypedef void (*Task)(
        const void* job, Py_ssize_t first, Py_ssize_t last, char* scratch
    ) noexcept nogil

    ctypedef struct Call:  # The run-time's services, which common/parallel.pxd describes.
        void* (*allocate)(Call*, double) noexcept nogil
        void (*run_tasks)(Call*, Task, const void*, Py_ssize_t, int, double) noexcept nogil
        bint (*should_stop)(Call*) noexcept nogil
        void (*defer_signals)(Call*) noexcept nogil
        void (*refuse)(Call*, const char*) noexcept nogil

    # Only the run-time needs the rest.

    ctypedef union Argument:
        Array array
        Arrays arrays
        Integers integers
        Numbers numbers
        const void* fields
        const char* text
        Py_ssize_t integer
        double number

    ctypedef enum ArgumentKind:
        ARRAY_ARGUMENT, INDEX_ARRAY_ARGUMENT, ARRAYS_ARGUMENT, INTEGERS_ARGUMENT, NUMBERS_ARGUMENT
        FIELDS_ARGUMENT, TEXT_ARGUMENT, INTEGER_ARGUMENT, NUMBER_ARGUMENT

    ctypedef struct Parameter:
        const char* name
        ArgumentKind kind
        Py_ssize_t size  # in bytes: of an array's element, or 0 for any; or of a struct

    ctypedef struct EntryPoint:
        const char* name
        void (*run)(Call*, const Argument*) noexcept
        const Parameter* parameters
        Py_ssize_t parameter_count

    const int COMPILED_ABI_VERSION "ABI_VERSION"
    const char* ENTRY_POINTS_CAPSULE  # The name of a capsule that holds a list of them, to a NULL.

cdef enum:
    CACHE_LINE = 64
