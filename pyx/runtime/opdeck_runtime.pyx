# cython: freethreading_compatible=True
"""All of the CPU back end that faces Python: it calls the kernels, and serves them while they run.

A kernel is entered with the GIL held, and the GIL is released for each of its parallel loops.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from runtime.abi cimport (
    ARRAY_ARGUMENT, ARRAYS_ARGUMENT, CACHE_LINE, COMPILED_ABI_VERSION, ENTRY_POINTS_CAPSULE,
    FIELDS_ARGUMENT, INDEX_ARRAY_ARGUMENT, INTEGER_ARGUMENT, INTEGERS_ARGUMENT, NUMBER_ARGUMENT,
    NUMBERS_ARGUMENT, TEXT_ARGUMENT, Argument, ArgumentKind, Array, Arrays, Call, EntryPoint,
    Integers, Numbers, Parameter, Task
)

import contextlib
import contextvars
import os
import sys
import threading


cdef extern from "runtime/cpu_features.h":
    bint runs_avx2()
    bint runs_avx512()
    bint runs_neon()

cdef extern from "runtime/interruption.h" nogil:
    ctypedef struct Interruption:
        void (*handle_signals)(Interruption*) noexcept nogil
    void start_watching(Interruption*, void (*)(Interruption*) noexcept nogil, unsigned long)
    void stop(Interruption*)
    bint was_stopped(Interruption*)
    bint is_stopped(Interruption*)

cdef extern from "runtime/thread_pool.h" nogil:
    ctypedef struct Loop:
        Task task
        const void* job
        Py_ssize_t items
        int threads
        char* scratch
        size_t scratch_step
        Interruption* interruption
    int create_pool()
    void run_loop(Loop*)

cdef extern from *:
    const bint OPDECK_THREADS
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL

cdef enum:
    SMALL_SCRATCH = 32 << 10  # Bytes that lie on the stack, which spares a tiny call an array.
    MOST_PARAMETERS = 24
    MOST_WORDS = 1024  # In one call's tuples: a dozen for each of NumPy's 64 axes, and more.

ABI_VERSION = COMPILED_ABI_VERSION
HAS_THREADS = OPDECK_THREADS
cdef unsigned long main_thread = threading.main_thread().ident


def _become_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


cnp.import_array()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_main_thread)
if create_pool():
    raise MemoryError("there is no memory for the thread pool")


def supported_builds():
    """List the builds that this processor can run, the fastest last."""
    runs = {"baseline": True, "neon": runs_neon(), "avx2": runs_avx2(), "avx512": runs_avx512()}
    return [build for build in runs if runs[build]]


# A call in progress


cdef union Word:
    int64_t integer
    double number


cdef struct Frame:  # A pointer to either of the first two fields leads back to it.
    Call call
    Interruption interruption
    PyObject* scratch  # a list of arrays
    PyObject* errors  # a list, of which the first is raised
    bint in_loop  # If so, the caller has released the GIL.
    Py_ssize_t words_used
    Word[MOST_WORDS] words


cdef void fail(Frame* frame, error) noexcept:
    (<list>frame.errors).append(error)
    stop(&frame.interruption)


cdef void handle_signals(Interruption* interruption) noexcept with gil:
    try:
        process = os.getpid()
        PyErr_CheckSignals()
        if os.getpid() != process:  # The ranges that workers hold would never be done here.
            raise RuntimeError("a signal's handler forked during a kernel: call it again")
    except BaseException as error:
        fail(<Frame*>(<char*>interruption - sizeof(Call)), error)


cdef cnp.ndarray new_memory(double size):
    """It comes from NumPy, which asks for huge pages and reports to tracemalloc."""
    if size > 2.0 ** 52:
        raise MemoryError(f"it needs {size:.3g} bytes of scratch memory")
    cdef cnp.npy_intp length = <cnp.npy_intp>size + CACHE_LINE
    return cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)


cdef inline size_t whole_lines(size_t size) noexcept:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline char* start_of(cnp.ndarray memory) noexcept:
    return <char*>whole_lines(<size_t>cnp.PyArray_DATA(memory))


cdef void* reserve(Frame* frame, double size) except NULL:
    cdef cnp.ndarray memory = new_memory(size)
    (<list>frame.scratch).append(memory)
    return start_of(memory)


# The services of common/parallel.pxd


cdef void* allocate(Call* call, double size) noexcept with gil:
    try:
        return reserve(<Frame*>call, size)
    except MemoryError as error:
        fail(<Frame*>call, error)
        return NULL


cdef void run_tasks(
    Call* call, Task task, const void* job, Py_ssize_t items, int threads, double scratch
) noexcept nogil:
    cdef Loop loop
    loop.task, loop.job, loop.items = task, job, items
    loop.interruption = &(<Frame*>call).interruption
    loop.threads = <int>min(max(threads, 1), items) if OPDECK_THREADS else 1
    loop.scratch, loop.scratch_step = NULL, 0
    if items <= 0 or was_stopped(loop.interruption):
        return
    cdef Frame* frame = <Frame*>call
    if not frame.in_loop:
        frame.in_loop = True
        run_with_scratch(frame, &loop, max(scratch, 0))
        frame.in_loop = False
    elif scratch > 0:
        run_with_scratch(frame, &loop, scratch)
    else:  # A loop within a task need not wait for the GIL.
        run_loop(&loop)


cdef void run_with_scratch(Frame* frame, Loop* loop, double scratch) noexcept with gil:
    cdef cnp.ndarray memory
    cdef char[SMALL_SCRATCH + CACHE_LINE] small
    loop.scratch = <char*>whole_lines(<size_t>small)
    if loop.threads * (scratch + CACHE_LINE) > SMALL_SCRATCH:
        try:
            memory = new_memory(loop.threads * (scratch + CACHE_LINE))
        except MemoryError as error:
            fail(frame, error)
            return
        loop.scratch = start_of(memory)
    loop.scratch_step = whole_lines(<size_t>scratch)
    with nogil:
        run_loop(loop)


cdef bint should_stop(Call* call) noexcept nogil:
    return is_stopped(&(<Frame*>call).interruption)


cdef void defer_signals(Call* call) noexcept nogil:
    (<Frame*>call).interruption.handle_signals = NULL


cdef void refuse(Call* call, const char* message) noexcept with gil:
    fail(<Frame*>call, ValueError(message.decode()))


# Arguments


cdef Array as_array(value, const Parameter* parameter) except *:
    if value is None:
        return Array(NULL, NULL, 0, 0, 0)
    if not cnp.PyArray_Check(value):
        raise TypeError(f"a kernel's {parameter.name.decode()} is a {type(value)}, and no array")
    cdef cnp.ndarray array = value
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef bint fits = (
        size in (4, 8) if parameter.kind == INDEX_ARRAY_ARGUMENT else parameter.size in (0, size)
    )
    if not (fits and cnp.PyArray_ISCARRAY_RO(array)):
        wanted = f"{parameter.size}-byte elements, and not {value.dtype}"
        raise TypeError(
            f"a kernel's {parameter.name.decode()} has not been prepared for it: it needs "
            f"{'to be aligned and C-contiguous' if fits else wanted}"
        )
    return Array(
        cnp.PyArray_DATA(array), <const Py_ssize_t*>cnp.PyArray_DIMS(array),
        cnp.PyArray_NDIM(array), cnp.PyArray_SIZE(array), size,
    )


cdef Arrays as_arrays(Frame* frame, values, const Parameter* parameter) except *:
    cdef Py_ssize_t count = len(values), i
    cdef Array* arrays = <Array*>reserve(frame, <double>count * sizeof(Array))
    for i in range(count):
        arrays[i] = as_array(values[i], parameter)
    return Arrays(arrays, count)


cdef int append_words(Frame* frame, values, ArgumentKind kind) except -1:
    """Flatten a nested tuple into the frame."""
    cdef Word* word
    for value in values:
        if isinstance(value, tuple):
            append_words(frame, value, kind)
            continue
        if frame.words_used == MOST_WORDS:
            raise TypeError(f"a kernel's tuples hold more than {MOST_WORDS} numbers")
        word = &frame.words[frame.words_used]
        frame.words_used += 1
        if kind == NUMBERS_ARGUMENT or (kind == FIELDS_ARGUMENT and isinstance(value, float)):
            word.number = value
        else:
            word.integer = value
    return 0


cdef int convert(Frame* frame, value, const Parameter* parameter, Argument* argument) except -1:
    cdef ArgumentKind kind = parameter.kind
    cdef Py_ssize_t first = frame.words_used
    if kind in (INTEGERS_ARGUMENT, NUMBERS_ARGUMENT, FIELDS_ARGUMENT) and value is not None:
        append_words(frame, value, kind)
    cdef const Word* words = frame.words + first
    cdef Py_ssize_t count = frame.words_used - first
    if kind in (ARRAY_ARGUMENT, INDEX_ARRAY_ARGUMENT):
        argument.array = as_array(value, parameter)
    elif kind == ARRAYS_ARGUMENT:
        argument.arrays = as_arrays(frame, value, parameter)
    elif kind == INTEGER_ARGUMENT:
        argument.integer = value
    elif kind == NUMBER_ARGUMENT:
        argument.number = value
    elif kind == TEXT_ARGUMENT:
        argument.text = PyUnicode_AsUTF8AndSize(value, NULL)
    elif kind == INTEGERS_ARGUMENT:
        argument.integers = Integers(<const int64_t*>words, count)
    elif kind == NUMBERS_ARGUMENT:
        argument.numbers = Numbers(<const double*>words, count)
    elif count * <Py_ssize_t>sizeof(Word) == parameter.size:
        argument.fields = words
    else:
        raise TypeError(f"a kernel's {parameter.name.decode()} is no struct of {count} fields")
    return 0


cdef object trace = contextvars.ContextVar("opdeck.trace", default=None)
cdef object current_trace = trace.get


@contextlib.contextmanager
def tracing():
    """In the block, a kernel only adds itself and its arguments by name to the list it yields."""
    entered = []
    token = trace.set(entered)
    try:
        yield entered
    finally:
        trace.reset(token)


@cython.final
cdef class Kernel:
    """An entry point of a library, called as a function of the parameters after its `Call*`."""

    cdef const EntryPoint* entry
    cdef tuple names

    def __call__(self, *positional, **keywords):
        cdef Py_ssize_t given = len(positional)
        if given + len(keywords) != self.entry.parameter_count:
            raise TypeError(f"the kernel {self.entry.name.decode()} takes {', '.join(self.names)}")
        cdef list values = list(positional)
        for name in self.names[given:]:
            values.append(keywords[name])
        self.run(values)

    cdef int run(self, list values) except -1:
        cdef Argument[MOST_PARAMETERS] arguments
        cdef list scratch = [], errors = []
        cdef Py_ssize_t i
        cdef Frame frame
        if (entered := current_trace()) is not None:
            entered.append((self, dict(zip(self.names, values))))
            return 0
        frame.call = Call(allocate, run_tasks, should_stop, defer_signals, refuse)
        frame.scratch, frame.errors, frame.words_used = <PyObject*>scratch, <PyObject*>errors, 0
        frame.in_loop = False
        start_watching(&frame.interruption, handle_signals, main_thread)
        for i in range(self.entry.parameter_count):
            convert(&frame, values[i], &self.entry.parameters[i], &arguments[i])
        self.entry.run(&frame.call, arguments)
        if errors:
            scratch.clear()  # The traceback would keep it.
            raise errors.pop(0)
        return 0


@cython.final
cdef class Replay:
    """A kernel's call that can be made again. It takes new arrays, and returns a new result.

    Args:
        kernel: What to call.
        constants: Its arguments, of which those below are replaced.
        allocate: Returns an empty result.
        arrays: For each array argument, its position, its place among the new arrays or -1 for the
            result, and None or a function to pass it through.
        threads: The position of that argument, and None or a function that returns it.
    """

    cdef Kernel kernel
    cdef tuple constants, arrays
    cdef object allocate, count_threads
    cdef Py_ssize_t threads_at

    def __cinit__(self, Kernel kernel not None, constants, allocate, arrays, threads):
        self.kernel, self.constants, self.allocate = kernel, tuple(constants), allocate
        self.arrays = tuple(arrays)
        self.threads_at, self.count_threads = threads
        if len(self.constants) != len(kernel.names):
            raise TypeError(f"the kernel takes {', '.join(kernel.names)}")

    @cython.boundscheck(True)
    def __call__(self, given):
        cdef list values = list(self.constants)
        cdef Py_ssize_t position, place
        result = self.allocate()
        for position, place, find in self.arrays:
            array = result if place < 0 else given[place]
            values[position] = array if find is None else find(array)
        if self.count_threads is not None:
            values[self.threads_at] = min(values[self.threads_at], self.count_threads())
        self.kernel.run(values)
        return result


def kernels_of(library):
    """Return a library's kernels by name."""
    cdef const EntryPoint** entries = <const EntryPoint**>PyCapsule_GetPointer(
        library.entry_points, ENTRY_POINTS_CAPSULE
    )
    cdef Kernel kernel
    kernels = {}
    while entries[0] != NULL:
        kernel = Kernel.__new__(Kernel)
        kernel.entry = entries[0]
        if kernel.entry.parameter_count > MOST_PARAMETERS:
            raise TypeError(f"{kernel.entry.name.decode()} has over {MOST_PARAMETERS} parameters")
        kernel.names = tuple([
            sys.intern(kernel.entry.parameters[i].name.decode())
            for i in range(kernel.entry.parameter_count)
        ])
        kernels[kernel.entry.name.decode()] = kernel
        entries += 1
    return kernels
