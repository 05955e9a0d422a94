from gemm.operands cimport Gemm


cdef struct Rows:  # MR runs of bytes that will soon be needed. They need not lie in any array.
    size_t start
    Py_ssize_t step


cdef extern void multiply_strip(
    const Gemm* strip, Py_ssize_t panel_step, Rows next_a, Rows next_c
) noexcept nogil
