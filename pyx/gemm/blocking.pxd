from gemm.operands cimport Gemm
from runtime.abi cimport Call

cdef extern void gemm(Call* call, const Gemm* product) noexcept nogil
