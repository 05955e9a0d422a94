# What the tasks of a convolution, its adjoint and its weights' gradient have in common.
#
# A task takes a tile of pixels, packs the source that it reads into a padded buffer that stays in
# the cache, and runs the GEMM over that. No column matrix is ever made. A 1 x 1 convolution has its
# axes run together into a plain matrix product, and a depthwise one multiplies lane by lane.

from common.windows cimport Axis
from convolution.filters cimport Filters, panel_count
from convolution.geometry cimport AXES, FeatureMap, Slice
from gemm.operands cimport KC, NR, Segment
from runtime.abi cimport Array, Call, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    SHARED_BYTES = 32 << 20  # The most scratch for packed weights, which leaves as much to threads.
    STRIP_VECTORS = 8
    STRIP = STRIP_VECTORS * LANES  # Pixels of a row that a single long filter makes together.

cdef enum:  # Winograd's F(4x4, 3x3)
    BLOCK = 4
    POINTS = 6
    POINTS_2D = 36
    OWN_POINT_STEP = KC * NR + LANES  # Between the taps, or points, of a task's own filters.


cdef struct Job:
    Call* call
    FeatureMap source
    FeatureMap result  # For the weights' gradient, the result's gradient.
    Filters filters
    Axis[AXES] axes
    bint adjoint
    bint pointwise  # The spatial axes are then run together.
    bint depthwise  # The filters are then one group, of depth 1.
    # Channels-last reals can serve as their own buffer.
    bint reads_in_place
    bint writes_in_place
    bint finishes_in_registers  # The GEMM applies the residual and the activation.
    bint winograd

    # Where either of these is NULL, each task makes what it needs of it.
    real* packed  # The panels; for the weights' gradient, those of each part.
    real* transformed  # The filters in Winograd's domain, as [panel][point][depth][width].
    Py_ssize_t panel_length
    const real* bias  # a panel's width for each
    stored* residual  # laid out like the result, or NULL
    int activation

    # A huge kernel is taken in sections, which are runs of its taps.
    Py_ssize_t[AXES] section  # the extents of one
    Py_ssize_t sections

    Py_ssize_t[AXES] extents  # of a tile
    Py_ssize_t tiles
    Py_ssize_t panels  # to a task
    Py_ssize_t depths  # to a task
    Py_ssize_t parts
    Py_ssize_t pitch  # of the source's buffer
    Py_ssize_t result_pitch


cdef struct Block:  # Up to BLOCK x BLOCK results, which Winograd makes together from one patch.
    Py_ssize_t source  # the patch's first pixel, in the source's buffer
    Py_ssize_t result  # its own first pixel, in the result's
    Py_ssize_t rows
    Py_ssize_t columns
    bint direct  # Winograd would not be accurate here.
    bint pending  # The panel in hand has yet to make it.


cdef struct Workspace:  # A thread's scratch.
    real* buffer
    real* result
    real* residual
    real* transformed  # The source's patches in Winograd's domain, which the products are in too.
    real* products
    real* filters
    Py_ssize_t* a_rows
    Py_ssize_t* c_rows
    Segment* segments
    Block* blocks


cdef struct Share:  # The channels of one task.
    Py_ssize_t first_panel  # numbered over all groups
    Py_ssize_t stop_panel
    Py_ssize_t first_result
    Py_ssize_t results
    Py_ssize_t first_source
    Py_ssize_t sources


cdef struct Grids:  # Some slices, as counts and steps on each axis, in reals.
    Py_ssize_t[AXES] results
    Py_ssize_t[AXES] result_steps  # in the source's buffer
    Py_ssize_t[AXES] taps
    Py_ssize_t[AXES] tap_steps  # in the source's buffer
    Py_ssize_t[AXES] filter_steps  # in a panel
    Py_ssize_t first_filter


cdef inline Py_ssize_t share_count(const Job* job) noexcept nogil:
    return job.filters.groups * ceil_divide(panel_count(&job.filters), job.panels)


cdef inline Py_ssize_t filter_point_step(const Job* job) noexcept nogil:
    return job.filters.depth * job.filters.width + LANES


cdef inline Py_ssize_t all_panels(const Job* job) noexcept nogil:
    return job.filters.groups * panel_count(&job.filters)


cdef extern Job describe_filters(
    Call* call, Array weight, Py_ssize_t groups, bint adjoint, bint channels_last
) noexcept nogil
cdef extern Job start_job(
    Call* call, Array source, Array weight, Array result, Integers stride, Integers padding,
    Integers dilation, Py_ssize_t groups, bint adjoint, bint channels_last,
) noexcept nogil
cdef extern void cut_kernel(Job* job, Py_ssize_t taps) noexcept nogil
cdef extern Job section_of(const Job* job, Py_ssize_t number) noexcept nogil
cdef extern void size_tasks(Job* job, Py_ssize_t panels, Py_ssize_t depths) noexcept nogil
cdef extern int fit_in_scratch(Job* job, int threads, double shared) noexcept nogil
cdef extern double scratch_limit(const Job* job) noexcept nogil
cdef extern Slice slice_over(
    const Job* job, int axis, Py_ssize_t first, Py_ssize_t count
) noexcept nogil
cdef extern double lay_out_workspace(const Job* job, char* scratch, Workspace* work) noexcept nogil
cdef extern Share share_at(const Job* job, Py_ssize_t number) noexcept nogil
cdef extern Grids grids_of(const Job* job, const Slice* slices) noexcept nogil
cdef extern void copy_panels(
    const Job* job, Py_ssize_t first, Py_ssize_t last, bint to_packed
) noexcept nogil
