from roi.boxes cimport Tap
from roi.job cimport Ahead
from roi.lines cimport Lines
from simd.vector cimport real


cdef struct BinRow:
    Lines lines
    const Tap* rows
    Py_ssize_t row_count
    const Tap* columns  # `column_count` for each bin
    Py_ssize_t column_count
    Py_ssize_t count  # of bins
    real* slots  # out: a result for each bin, `block` apart
    Py_ssize_t block
    Ahead ahead


cdef extern bint max_row(const BinRow* bins) noexcept nogil
