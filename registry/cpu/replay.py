"""Repeats a small call without the Python between its plan and its entry point.

That Python takes longer than a small kernel does. For some ops, all that it does is to work out the
arguments of one entry point from shapes and options. Such a kernel is run once on Specs in place of
arrays, and the arguments that it gives are kept.
"""

from functools import partial
from typing import Any

import numpy as np

from ..core.abstract_eval import AbstractCall
from ..core.arrays import Spec
from ..core.backend import Kernel, Repeat
from ..lowering.elementwise import MOST_AXES
from .builds import runtime
from .packing import Deferred
from .threads import get_num_threads, unlimited


def replay(kernel: Kernel, call: AbstractCall, threaded: bool = False) -> Repeat | None:
    """Return a function from a call's arrays to its result, or None if the kernel must run in full.

    The kernel may look only at its arrays' shapes and dtypes, and must pass them to one entry point
    as they are or through `packed_form`. It is excused from that for an empty array, or one with
    very many axes. Only if `threaded` is a call replayed that could use several threads.
    """
    shape, dtype = call.outputs.shape, call.outputs.dtype
    *arrays, out = specs = [*call.specs.values(), Spec(shape, dtype)]
    if any(spec and not (spec.size and spec.ndim <= MOST_AXES) for spec in specs):
        return None
    with runtime.tracing() as entered, unlimited():
        kernel(*arrays, out=out, **call.kernel_options)
    ((entry, named),) = entered
    most_threads, threads_at = named["threads"], list(named).index("threads")
    if most_threads > 1 and not threaded:
        return None

    places = {id(spec): place for place, spec in enumerate(arrays) if spec} | {id(out): -1}
    replaced = []
    for position, value in enumerate(named.values()):
        array, find = (value.array, value.finder()) if type(value) is Deferred else (value, None)
        if id(array) in places:
            replaced.append((position, places[id(array)], find))
    # Their number can change from one call to the next.
    threads = threads_at, get_num_threads if most_threads > 1 else None
    repeat: Repeat = runtime.Replay(
        entry, named.values(), partial(np.empty, shape, dtype), replaced, threads
    )
    return repeat


def replayed(*ops: str) -> dict[str, dict[str, Any]]:
    """Return the terms with which `Lowering.bind` has these ops replayed."""
    return {op: {"specialise": replay} for op in ops}
