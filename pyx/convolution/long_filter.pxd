from convolution.geometry cimport Slice
from convolution.job cimport Job, Share, Workspace
from simd.vector cimport LANES, real

cdef enum:
    LONG_ROW = 16  # Taps. Fewer do not repay taking the source one channel at a time.


cdef inline bint has_long_filter(const Job* job) noexcept nogil:
    """Tell whether each group makes one channel, with long rows of neighbouring taps and pixels."""
    return (
        job.filters.columns == 1 and job.axes[3].stride == job.axes[3].dilation == 1
        and job.axes[3].kernel >= LONG_ROW and job.result.sizes[3] >= 2 * LANES
    )


cdef extern void convolve_along_rows(
    const Job* job, const Workspace* work, const Slice* slices, const Share* share,
    const real* panel, real* result, const Py_ssize_t* result_steps, bint starts,
) noexcept nogil
