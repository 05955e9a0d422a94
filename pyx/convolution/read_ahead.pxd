from convolution.microkernel cimport Epilogue
from gemm.operands cimport Gemm
from runtime.abi cimport Call
from simd.vector cimport real

cdef extern void gemm_reading_ahead(
    Call* call, const Gemm* product, const real* upcoming, Py_ssize_t length, Epilogue epilogue
) noexcept nogil
