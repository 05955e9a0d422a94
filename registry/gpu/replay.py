"""Repeats a call without the Python between its plan and its launches.

That Python takes longer than most kernels do on a fast card. So when a call is made again, it is
run once on placeholders, and what it launches is kept: functions, grids and packed arguments. Later
calls only fill in their arrays' addresses. A kernel that does more than launch is left as it is.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..core.abstract_eval import AbstractCall
from ..core.arrays import WIDEST_LOAD, Array, Spec, array_module
from ..core.backend import Kernel
from ..core.tree import map_leaves
from ..lowering.common.placeholders import Address, Clearing, LibraryCall, Placeholder, Trace
from .module import Launch, Value, function_of, stand_in

Step: TypeAlias = Callable[[list[int]], None]
"""Takes the address of each buffer."""


def trace_of(kernel: Kernel, arrays: Sequence[Any], out: Any, options: Any) -> Trace | None:
    """Run a kernel on placeholders for these Specs, or return None if it needs real arrays."""
    trace, numbers = Trace(), itertools.count()

    def placeholder(spec: Spec) -> Placeholder:
        return Placeholder(spec.shape, spec.dtype, trace, next(numbers), 0)

    def record(launch: Launch) -> None:
        trace.steps.append(launch._replace(arguments=list(map(_detached, launch.arguments))))

    arrays, out = map_leaves(placeholder, (list(arrays), out))
    token = stand_in.set(record)
    try:
        kernel(*arrays, out=out, **options)
    except Exception:  # NumPy and CuPy refuse a placeholder in many ways.
        return None
    finally:
        stand_in.reset(token)
    return trace


def _detached(argument: Any) -> Any:
    """Return an argument of a launch in a form that holds on to no scratch memory."""
    if argument is None or isinstance(argument, Value):
        return argument
    if not isinstance(argument, Placeholder):
        raise TypeError("a trace cannot keep a real array")
    return argument.address


def _launching(launch: Launch) -> Step:
    function = function_of(launch.source, launch.name).kernel
    grid, block = (launch.blocks,), (launch.threads,)
    # An int arrives as 64 bits, and so serves as a pointer.
    values = [a.value if isinstance(a, Value) else 0 for a in launch.arguments]
    pointers = [(i, *a) for i, a in enumerate(launch.arguments) if isinstance(a, Address)]

    def step(addresses: list[int]) -> None:
        arguments = values.copy()
        for position, buffer, offset in pointers:
            arguments[position] = addresses[buffer] + offset
        function(grid, block, tuple(arguments))

    return step


def _clearing(clearing: Clearing) -> Step:
    cuda, ((buffer, offset), size) = array_module("cuda").cuda, clearing

    def step(addresses: list[int]) -> None:
        if size:
            stream = cuda.get_current_stream().ptr
            cuda.runtime.memsetAsync(addresses[buffer] + offset, 0, size, stream)

    return step


def _calling(call: LibraryCall) -> Step:
    function, arrays = call.prepare(), call.arrays
    return lambda addresses: function(*[addresses[buffer] + offset for buffer, offset in arrays])


_STEPS: dict[type, Callable[[Any], Step]] = {
    Launch: _launching,
    Clearing: _clearing,
    LibraryCall: _calling,
}


def steps_of(trace: Trace) -> list[Step]:
    """Return what runs a trace on the current card."""
    return [_STEPS[type(step)](step) for step in trace.steps]


def addresses_of(nest: Sequence[Any]) -> list[int]:
    """List the addresses of the buffers, as `trace_of` numbers them."""
    addresses = []
    for part in nest:
        if isinstance(part, (tuple, list)):
            addresses += addresses_of(part)
        elif part is not None:
            addresses.append(part.data.ptr)
    return addresses


def replay(kernel: Kernel, call: AbstractCall) -> Kernel:
    """Return a quicker kernel for calls like this one, or else `kernel` itself."""
    trace = trace_of(kernel, call.kernel_specs(), call.kernel_outputs, call.kernel_options)
    if trace is None:
        return kernel
    steps, scratch_bytes = steps_of(trace), trace.scratch_bytes
    allocate = array_module("cuda").cuda.alloc

    def replayed(*arrays: Array, out: Any, **options: Any) -> None:
        addresses = addresses_of((*arrays, out))
        if functools.reduce(operator.or_, addresses) % WIDEST_LOAD:  # The trace's were aligned.
            kernel(*arrays, out=out, **options)
            return
        # CuPy's pool reuses memory in stream order, so the scratch outlasts the kernels.
        scratch = allocate(scratch_bytes) if scratch_bytes else None
        addresses.append(scratch.ptr if scratch else 0)
        for step in steps:
            step(addresses)

    return replayed
