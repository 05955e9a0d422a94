"""A 1 x 1 convolution of channels-first reals, which is the weights' matrix times each image's.

The GEMM reads the weights where they lie, and its lanes are pixels, so nothing is transposed. The
terms are added in the direct path's order.
"""

from common.activations cimport NO_ACTIVATION, RELU, activate
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop
from convolution.job cimport Job
from convolution.microkernel cimport DEEPEST, even_part, into_scratch
from convolution.read_ahead cimport gemm_reading_ahead
from gemm.operands cimport MR, NR, Gemm, Segment
from simd.storage cimport STORES_REALS, load_some, store_some, stored, to_real
from simd.vector cimport LANES, ceil_divide, load_reals, prefetch, real, splat, store_reals, vec

cdef enum:
    # A task's part of the result. Its rows of the source are long enough to stream from memory.
    MOST_CHANNELS = 48 * MR
    SPAN = 64  # Pixels: whole panels in any build.


cdef struct Workspace:
    real[DEEPEST * SPAN] panels  # [panel][k][NR]
    real[MOST_CHANNELS * SPAN] sums
    Py_ssize_t[MOST_CHANNELS] a_rows
    Py_ssize_t[MOST_CHANNELS] c_rows


cdef struct Part:  # Of one group of one image.
    const stored* source
    const stored* weights
    Py_ssize_t offset  # in the result
    Py_ssize_t channels
    Py_ssize_t pixels


cdef struct Product:
    const Job* job
    const stored* bias  # or NULL
    Py_ssize_t channels  # to a task


cdef void pack_pixels(
    const stored* source, Py_ssize_t step, Py_ssize_t depth, Py_ssize_t pixels, real* panels
) noexcept nogil:
    cdef Py_ssize_t k, i
    for k in range(depth):
        for i from 0 <= i < pixels by LANES:
            # The runs are too short and far apart for the processor to see them coming.
            prefetch(<size_t>(source + i) + 12 * step * sizeof(stored))
            store_reals(
                panels + (i // NR * DEEPEST + k) * NR + i % NR, load_some(source + i, pixels - i)
            )
        source += step


cdef void multiply_part(const Job* job, Workspace* work, Part part) noexcept nogil:
    """Add the part's products to the sums."""
    cdef Py_ssize_t depth = job.filters.depth, step = job.source.steps.channel, start, i
    cdef Py_ssize_t together = even_part(depth, DEEPEST)
    cdef Segment whole = Segment(0, 0)
    cdef Gemm product = Gemm(
        NULL, &work.a_rows[0], 1, False, NULL, NR, NULL, &work.c_rows[0], NULL, part.channels, 0,
        &whole, 1, 0,
    )
    for start from 0 <= start < depth by together:
        if should_stop(job.call):
            return
        product.a, product.length = <const real*>part.weights + start, min(together, depth - start)
        pack_pixels(part.source + start * step, step, product.length, part.pixels, work.panels)
        for i from 0 <= i < part.pixels by NR:
            product.b, product.c = &work.panels[i * DEEPEST], &work.sums[i]
            product.columns = min(NR, part.pixels - i)
            gemm_reading_ahead(job.call, &product, product.b, 0, into_scratch())


cdef inline void store_part(
    const Job* job, const real* sums, Part part, int activation
) noexcept nogil:
    cdef Py_ssize_t step = job.result.steps.channel, channel, at, i
    cdef const stored* residual = job.residual
    cdef stored* result = job.result.data
    cdef vec total
    for channel in range(part.channels):
        for i from 0 <= i < part.pixels by LANES:
            at, total = part.offset + channel * step + i, load_reals(sums + channel * SPAN + i)
            if residual:
                total += load_some(residual + at, part.pixels - i)
            store_some(result + at, activate(activation, total), part.pixels - i)


cdef void product_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one part. Those that share their weights follow each other."""
    cdef const Product* plan = <const Product*>shared
    cdef const Job* job = plan.job
    cdef Workspace* work = <Workspace*>scratch
    cdef Py_ssize_t pixels = job.result.sizes[3], images = job.result.sizes[0]
    cdef Py_ssize_t columns = job.filters.columns, depth = job.filters.depth
    cdef Py_ssize_t spans = ceil_divide(pixels, SPAN), shares = ceil_divide(columns, plan.channels)
    cdef Py_ssize_t item, left, image, share, group, channel, row, i
    cdef Part part
    cdef vec bias
    for row in range(plan.channels):
        work.a_rows[row], work.c_rows[row] = row * depth, row * SPAN
    for item in range(first, last):
        left, image, share = item % spans * SPAN, item // spans % images, item // spans // images
        group, channel = share // shares, share % shares * plan.channels
        part.channels, part.pixels = min(plan.channels, columns - channel), min(SPAN, pixels - left)
        channel += group * columns
        part.source = job.source.data + left + (
            (image * job.source.channels + group * depth) * pixels
        )
        part.weights = job.filters.data + channel * depth
        part.offset = (image * job.result.channels + channel) * pixels + left
        for row in range(part.channels):
            bias = splat(to_real(plan.bias[channel + row]) if plan.bias else 0)
            for i from 0 <= i < SPAN by LANES:
                store_reals(&work.sums[row * SPAN + i], bias)
        multiply_part(job, work, part)
        if job.activation == NO_ACTIVATION:
            store_part(job, work.sums, part, NO_ACTIVATION)
        elif job.activation == RELU:
            store_part(job, work.sums, part, RELU)
        else:
            store_part(job, work.sums, part, job.activation)


cdef bint is_plain_product(const Job* job, bint has_panels) noexcept nogil:
    """An image must have pixels to fill the lanes. Many ready panels repay transposing it."""
    return (
        STORES_REALS and job.pointwise and not (job.adjoint or job.depthwise)
        and job.source.steps.pixel == job.result.steps.pixel == 1
        and job.result.sizes[3] >= 8 * NR and not (has_panels and job.filters.columns >= 256)
    )


cdef void multiply_planes(Job* job, const stored* bias, int threads) noexcept nogil:
    cdef Py_ssize_t columns = job.filters.columns
    cdef Py_ssize_t spans = (
        job.filters.groups * job.result.sizes[0] * ceil_divide(job.result.sizes[3], SPAN)
    )
    cdef Py_ssize_t shares = max(
        ceil_divide(columns, MOST_CHANNELS), ceil_divide(4 * threads if threads > 1 else 1, spans)
    )
    cdef Product plan = Product(job, bias, ceil_divide(ceil_divide(columns, shares), MR) * MR)
    threads = min(threads, SCRATCH_BYTES // 2 // <int>sizeof(Workspace))
    run_tasks(
        job.call, product_task, &plan, spans * ceil_divide(columns, plan.channels), threads,
        sizeof(Workspace),
    )
