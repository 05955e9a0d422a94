"""Convolution and its adjoint: the entry point, and the tiles that most layers are made in."""

from libc.string cimport memset

from common.pack cimport Steps, pack
from common.parallel cimport allocate, run_tasks
from common.windows cimport Axis
from convolution.depthwise cimport convolve_strips, is_better_by_strips
from convolution.direct cimport convolve_directly
from convolution.epilogue cimport finish_tile
from convolution.filters cimport Filters, panel_count
from convolution.geometry cimport AXES
from convolution.job cimport (
    Job, Share, Workspace, all_panels, fit_in_scratch, lay_out_workspace, share_at, share_count,
    start_job
)
from convolution.microkernel cimport is_clamp
from convolution.packing cimport choose_method, prepare_filters, require_packed
from convolution.planes cimport convolve_planes, is_better_by_planes
from convolution.pointwise cimport is_plain_product, multiply_planes
from convolution.scatter cimport is_better_scattered, scatter
from convolution.sharing cimport share_out
from convolution.tiling cimport Tile, tile_at
from convolution.winograd cimport convolve_by_winograd
from runtime.abi cimport Array, Call, Integers
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, real


cdef void convolve_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one tile, for one share of the channels."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t shares = share_count(job), item, tile_number, share_number, last_share = -1
    cdef Tile tile
    cdef Share share
    cdef Workspace work
    lay_out_workspace(job, scratch, &work)
    for item in range(first, last):
        # A share's weights stay in the cache from tile to tile. Depthwise, a tile's pixels do.
        if job.depthwise:
            tile_number, share_number = item // shares, item % shares
        else:
            tile_number, share_number = item % job.tiles, item // job.tiles
        tile = tile_at(&job.result, job.extents, tile_number)
        share = share_at(job, share_number)
        if job.winograd:
            convolve_by_winograd(job, &work, &tile, share.first_panel, share.stop_panel)
        else:
            convolve_directly(job, &work, &tile, &share, share_number == last_share)
        if not job.finishes_in_registers:
            finish_tile(job, &work, &tile, &share)
        last_share = share_number


cdef const real* pack_bias(const Job* job, const stored* bias) noexcept nogil:
    """Return a panel's width of biases for each panel, or NULL if there is no memory."""
    cdef const Filters* filters = &job.filters
    cdef Py_ssize_t size = all_panels(job) * filters.width * sizeof(real), group
    cdef real* biases = <real*>allocate(job.call, size)
    if biases == NULL:
        return NULL
    memset(biases, 0, size)
    for group in range(0 if bias == NULL else filters.groups):
        pack(
            bias + group * filters.columns, Steps(1, 1), filters.columns, 1,
            biases + group * panel_count(filters) * filters.width, 0,
        )
    return biases


cdef bint picks_pixels(const Job* job) noexcept nogil:
    """Tell whether the layer is dense, and each of its windows is one pixel and never padding."""
    cdef const Axis* axis
    cdef int i
    for i in range(AXES):
        axis = &job.axes[i]
        if axis.kernel > 1 or axis.before or (axis.count - 1) * axis.stride >= axis.size:
            return False
    return not job.depthwise and (job.pointwise or not job.adjoint)


cdef void gather(Job* job, const stored* bias, int threads) noexcept nogil:
    job.bias = pack_bias(job, bias)
    cdef bint as_buffers = STORES_REALS and not job.winograd
    job.reads_in_place = as_buffers and job.source.steps.channel == 1 and picks_pixels(job)
    job.writes_in_place = (
        as_buffers and job.result.steps.channel == 1 and job.filters.columns % LANES == 0
    )
    job.finishes_in_registers = (
        job.writes_in_place and not job.depthwise and job.sections == 1 and is_clamp(job.activation)
    )
    cdef double shared = prepare_filters(job, threads)
    share_out(job, threads)
    threads = fit_in_scratch(job, threads, shared)
    cdef Workspace unused
    cdef double scratch = lay_out_workspace(job, NULL, &unused)
    run_tasks(job.call, convolve_task, job, job.tiles * share_count(job), threads, scratch)


cdef public void convolve(
    Call* call,
    Array source,  # in: not empty
    Array weight,  # in: the convolution's, also where its adjoint is asked for
    const real* kept,  # in: what `keep_filters` made of the weight, or None
    const stored* bias,  # in: or None
    stored* residual,  # in: like the result, or None. The adjoint takes none, nor an activation.
    int activation,
    Array result,  # out: not empty
    Integers stride,
    Integers padding,
    Integers dilation,
    Py_ssize_t groups,
    bint adjoint,
    bint direct,  # Never use Winograd.
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Job job = start_job(
        call, source, weight, result, stride, padding, dilation, groups, adjoint, channels_last
    )
    job.residual, job.activation = residual, activation
    if adjoint and is_better_scattered(&job):
        scatter(&job, bias, groups, channels_last, threads)
    elif is_plain_product(&job, kept != NULL):
        multiply_planes(&job, bias, threads)
    elif is_better_by_planes(&job):
        convolve_planes(&job, bias, threads)
    elif is_better_by_strips(&job):
        job.bias = pack_bias(&job, bias)
        require_packed(&job, kept, threads)
        convolve_strips(&job, threads)
    else:
        choose_method(&job, kept, direct)
        gather(&job, bias, threads)
