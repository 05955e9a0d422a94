from convolution.microkernel cimport Epilogue
from gemm.operands cimport Gemm

cdef extern void gemm_by_strips(
    const Gemm* product, Py_ssize_t panel_length, Epilogue epilogue
) noexcept nogil
