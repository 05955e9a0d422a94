from resizing.job cimport Job


cdef extern void choose_resizing_tile(Job* job, int threads) noexcept nogil
