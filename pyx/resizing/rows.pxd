from resizing.lines cimport Buffer, Pass, Taps


cdef extern void combine_rows(
    const Taps* taps, Buffer source, Py_ssize_t source_step, Buffer target, Py_ssize_t target_step,
    Py_ssize_t width,
) noexcept nogil
cdef extern void pass_by_rows(const Pass* work) noexcept nogil
