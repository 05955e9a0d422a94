from roi.boxes cimport Run, Taps
from roi.job cimport Job, Walk


cdef struct Layer:  # Some bins of a box in a volume, which share one bin of its depth.
    Run slices
    Taps rows
    Taps columns


# Fill the slots from the ring, or add their gradients to the other ring.
cdef extern void layer_means(const Job* job, Walk* walk, const Layer* layer) noexcept nogil
cdef extern void layer_maxima(const Job* job, Walk* walk, const Layer* layer) noexcept nogil
