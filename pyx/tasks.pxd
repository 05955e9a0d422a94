# The way from NumPy arrays to threads: checked pointers, checked scratch, and one parallel loop.

cimport numpy as cnp
from cython.parallel cimport prange, threadid

from vectors cimport stored

cdef enum:
    CACHE_LINE = 64
    HUGE_PAGE = 2 << 20
    # Enough that a thread which is held up leaves its share to the others.
    RANGES_PER_THREAD = 8

# Does items [first, last) of a job. What it writes must not depend on how the items are divided.
ctypedef void (*Task)(
    const void* job, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil


cdef inline void* data_of(cnp.ndarray array, Py_ssize_t item_size) except NULL:
    if not cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_ITEMSIZE(array) != item_size:
        raise TypeError("a kernel was given an array that the registry has not prepared")
    return cnp.PyArray_DATA(array)


cdef inline stored* elements_of(cnp.ndarray array) except NULL:
    return <stored*>data_of(array, sizeof(stored))


cdef inline cnp.ndarray allocate(double size):
    """Return `size` bytes of scratch. Sizes are doubles so that their products cannot overflow."""
    if size > 2.0 ** 52:
        raise MemoryError(f"it needs {size:.3g} bytes of scratch memory")
    cdef cnp.npy_intp length = <cnp.npy_intp>size
    return cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)


cdef inline size_t whole_lines(size_t size) noexcept nogil:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline int run_tasks(
    Task task, const void* job, Py_ssize_t items, int threads, double scratch_size
) except -1:
    """Share out `items` among at most `threads`, each with its own aligned scratch memory."""
    if items == 0:
        return 0
    threads = <int>min(threads, items)
    cdef cnp.ndarray memory = allocate(threads * (scratch_size + CACHE_LINE) + CACHE_LINE)
    cdef char* scratch = <char*>whole_lines(<size_t>cnp.PyArray_DATA(memory))
    cdef size_t share = whole_lines(<size_t>scratch_size)
    cdef Py_ssize_t ranges = min(items, threads * RANGES_PER_THREAD), number
    cdef Py_ssize_t length = items // ranges, longer = items % ranges
    with nogil:
        if threads == 1:
            task(job, 0, items, scratch)
        else:
            for number in prange(ranges, num_threads=threads, schedule="dynamic"):
                task(
                    job,
                    number * length + min(number, longer),
                    (number + 1) * length + min(number + 1, longer),
                    scratch + threadid() * share,
                )
    return 0


cdef inline void touch_task(
    const void* start, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Py_ssize_t page
    for page in range(first, last):
        (<char*>start)[page * HUGE_PAGE] = 0


cdef inline int touch_pages(cnp.ndarray output, int threads) except -1:
    """Have each page of a fresh output mapped by one thread. Two that reach a huge page together
    both clear one, so this pays before tasks whose writes are spread over the whole array."""
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(output)
    return run_tasks(touch_task, cnp.PyArray_DATA(output), size // HUGE_PAGE, threads, 0)
