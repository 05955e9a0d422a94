# What softmax, entropy and cross entropy have in common.
#
# A task owns whole strips, and passes over each a few times while it is in the cache. So a backward
# pass works the softmax out again at less cost than reading a saved one.

from common.indices cimport Indices
from common.reduce cimport Normaliser, Strip
from runtime.abi cimport Call, Integers, Task
from simd.storage cimport stored
from simd.vector cimport real


cdef struct Job:
    const stored* x
    const stored* dy  # NULL in a forward pass
    stored* out
    Py_ssize_t length, inner
    bint logarithmic
    bint keeps  # Whether the scratch has room for a strip.
    # Cross entropy's
    Indices labels
    Py_ssize_t ignored
    const stored* class_weight  # NULL for ones
    double* losses  # One for each line: written by the forward pass.
    const double* shares  # Their gradients, for the backward pass,
    Py_ssize_t share_step  # which is 0 if all have the same.
    # Soft cross entropy's too
    const real* probabilities  # In place of the labels, or NULL.
    real confidence, floor  # A smoothed probability is confidence * p + floor.


cdef extern Normaliser normalise_strip(
    const stored* x, const Strip* strip, real* kept
) noexcept nogil
cdef extern void run_strips(
    Call* call, Task task, Job* job, Integers shape, int threads
) noexcept nogil
