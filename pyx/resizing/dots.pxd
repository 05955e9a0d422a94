from resizing.lines cimport Pass


cdef extern void pass_by_dots(const Pass* work) noexcept nogil
