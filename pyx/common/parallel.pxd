# The run-time's services to a kernel: scratch memory, and the one parallel loop.
#
# A call is stopped by a lack of memory, by a refusal, or by a signal whose handler raises, such as
# Ctrl-C. Its loops then do nothing more, and the error is raised when the entry point returns.

from runtime.abi cimport CACHE_LINE, Array, Call, Task

cdef enum:
    HUGE_PAGE = 2 << 20
    SCRATCH_BYTES = 64 << 20  # What all threads together may use, however small the arrays.


cdef inline void* allocate(Call* call, double size) noexcept nogil:
    """Return `size` bytes on a cache line, which last until the entry point returns; or NULL, with
    the call stopped. Sizes are doubles so that their products cannot overflow. Not for tasks."""
    return call.allocate(call, size)


cdef inline void run_tasks(
    Call* call, Task task, const void* job, Py_ssize_t items, int threads, double scratch_size
) noexcept nogil:
    """Share out `items` among at most `threads`, each with its own aligned scratch memory."""
    call.run_tasks(call, task, job, items, threads, scratch_size)


cdef inline bint should_stop(Call* call) noexcept nogil:
    """The loop asks between items, so only a task whose single items can take long has to ask too.
    It costs about 30 ns."""
    return call.should_stop(call)


cdef inline void defer_signals(Call* call) noexcept nogil:
    """Let the call finish first, because it updates its arguments."""
    call.defer_signals(call)


cdef inline void refuse(Call* call, const char* message) noexcept nogil:
    """Stop the call with a ValueError. Not for tasks."""
    call.refuse(call, message)


cdef inline size_t whole_lines(size_t size) noexcept nogil:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline void touch_task(
    const void* start, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Py_ssize_t page
    for page in range(first, last):
        (<char*>start)[page * HUGE_PAGE] = 0


cdef inline void touch_pages(Call* call, Array output, int threads) noexcept nogil:
    """Have each page of a fresh output mapped by one thread. Two that reach a huge page together
    both clear one, so this pays before tasks whose writes are spread over the whole array."""
    run_tasks(
        call, touch_task, output.data, output.size * output.item_size // HUGE_PAGE, threads, 0
    )
