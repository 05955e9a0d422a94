"""When the weights are packed or transformed: once if frozen, or in each call, or in each task.

The bits are the same in every case.
"""

from common.parallel cimport allocate, run_tasks
from convolution.filters cimport FILTER_BATCH
from convolution.geometry cimport product_of
from convolution.job cimport (
    BLOCK, POINTS_2D, SHARED_BYTES, Job, all_panels, copy_panels, cut_kernel, describe_filters
)
from convolution.winograd cimport (
    filters_suit_winograd, transform_all_filters, windows_suit_winograd
)
from runtime.abi cimport CACHE_LINE, Array, Call
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    LONGEST_PANEL = 2 << 20  # Bytes. A kernel whose panels would be longer is cut into sections.
    # Winograd's filters are four times the weights. Past this size, they take longer to read from
    # memory than to make in the cache.
    TRANSFORMED_BYTES = 16 << 20
    # Filters that meet no more than these are left to the tasks, and so never go to memory.
    FEW_BLOCKS = 64
    FEW_PIXELS = 256


cdef struct Kept:  # The first cache line of what is kept. Its parts' offsets are in reals, or 0.
    Py_ssize_t panels
    Py_ssize_t transformed
    Py_ssize_t length
    bint suits_winograd


cdef inline double packed_bytes(const Job* job) noexcept nogil:
    return <double>all_panels(job) * job.panel_length * sizeof(real)


cdef inline Py_ssize_t transformed_length(const Job* job) noexcept nogil:
    return all_panels(job) * POINTS_2D * (job.filters.depth * job.filters.width + LANES)


cdef inline bint is_worth_transforming(const Job* job) noexcept nogil:
    return transformed_length(job) * sizeof(real) <= TRANSFORMED_BYTES


cdef inline Py_ssize_t most_taps(const Job* job) noexcept nogil:
    cdef Py_ssize_t tap_bytes = job.filters.depth * job.filters.width * sizeof(real)
    return max(LONGEST_PANEL // tap_bytes, 1)


cdef void pack_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    copy_panels(<const Job*>shared, first, last, True)


cdef void pack_all_filters(const Job* job, int threads) noexcept nogil:
    run_tasks(
        job.call, pack_filters_task, job,
        all_panels(job) * ceil_divide(job.filters.depth, FILTER_BATCH), threads, 0,
    )


# Frozen weights


cdef Kept lay_out_kept(const Job* job, bint slides) noexcept nogil:
    cdef Kept kept = Kept(0, 0, CACHE_LINE // sizeof(real), filters_suit_winograd(&job.filters))
    if job.filters.taps <= most_taps(job):
        kept.panels = kept.length
        kept.length += all_panels(job) * job.panel_length
    if slides and kept.suits_winograd and is_worth_transforming(job):
        kept.transformed = kept.length
        kept.length += transformed_length(job)
    return kept


cdef public void measure_kept_filters(
    Call* call,
    Array weight,  # in: not empty
    Py_ssize_t groups,
    bint adjoint,
    bint slides,  # The windows are those of Winograd's algorithm, which is allowed.
    bint channels_last,
    Py_ssize_t* length,  # out: in reals
) noexcept nogil:
    cdef Job job = describe_filters(call, weight, groups, adjoint, channels_last)
    length[0] = lay_out_kept(&job, slides).length


cdef public void keep_filters(
    Call* call,
    Array weight,
    Py_ssize_t groups,
    bint adjoint,
    bint slides,
    bint channels_last,
    real* memory,  # out: on a cache line, and of the length measured for the same arguments
    Py_ssize_t length,
    int threads,
) noexcept nogil:
    cdef Job job = describe_filters(call, weight, groups, adjoint, channels_last)
    cdef Kept kept = lay_out_kept(&job, slides)
    if kept.length > length:  # The weights have been changed by other means since then.
        kept.transformed = 0
    (<Kept*>memory)[0] = kept
    if kept.panels:
        job.packed = memory + kept.panels
        pack_all_filters(&job, threads)
    if kept.transformed:
        job.transformed = memory + kept.transformed
        transform_all_filters(&job, threads)


# Each call


cdef void choose_method(Job* job, const real* kept, bint direct) noexcept nogil:
    """Choose Winograd's algorithm or sections, and take up what is `kept`, which may be NULL."""
    cdef const Kept* parts = <const Kept*>kept
    job.winograd = not direct and windows_suit_winograd(job) and (
        parts.suits_winograd if kept else filters_suit_winograd(&job.filters)
    )
    if not job.winograd:
        cut_kernel(job, most_taps(job))
    if kept and parts.panels:
        job.packed = <real*>kept + parts.panels
    if kept and parts.transformed:
        job.transformed = <real*>kept + parts.transformed


cdef double prepare_filters(Job* job, int threads) noexcept nogil:
    """Pack or transform the filters beforehand, where that pays. Returns the bytes it took."""
    cdef const Py_ssize_t* sizes = &job.result.sizes[0]
    cdef double size = 0, blocks = ceil_divide(sizes[2], BLOCK) * ceil_divide(sizes[3], BLOCK)
    if job.winograd and not job.transformed:
        if blocks * sizes[0] * sizes[1] > FEW_BLOCKS and is_worth_transforming(job):
            size = transformed_length(job) * sizeof(real)
            job.transformed = <real*>allocate(job.call, size)
            transform_all_filters(job, threads)
    elif not (job.winograd or job.packed) and job.sections == 1:
        if product_of(sizes) > FEW_PIXELS and packed_bytes(job) <= SHARED_BYTES:
            size = packed_bytes(job)
            job.packed = <real*>allocate(job.call, size)
            pack_all_filters(job, threads)
    return size


cdef void require_packed(Job* job, const real* kept, int threads) noexcept nogil:
    """Take up the panels that are `kept`, which may be NULL, or pack them now."""
    if kept and (<const Kept*>kept).panels:
        job.packed = <real*>kept + (<const Kept*>kept).panels
    else:
        job.packed = <real*>allocate(job.call, packed_bytes(job))
        pack_all_filters(job, threads)
