"""Running a task for every example of a `vmap`: in one call of the op, or else in one for each."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.tree import leaves
from ._tasks import INCOMING, Task

_SCRATCH = 64 << 20  # The bytes that copies may take, even where the arrays take fewer.


def fill(task: Task, depth: int, inputs: Sequence[Array], out: Sequence[Array]) -> None:
    """Write a task's results to `out`.

    Every array starts with `depth` axes, one for each `vmap`. An input has size 1 on the axis of a
    `vmap` that does not map it.
    """
    if not depth:
        task.fill(task.arguments(inputs), out)
        return
    batch = out[0].shape[:depth]
    spread = [np.broadcast_to(array, batch + array.shape[depth:]) for array in inputs]
    if math.prod(batch) > 1 and _can_join(task, depth, inputs, spread, out):
        # Bad values are left to the loop, whose error counts within the example.
        with suppress(IndexError, ValueError):
            _fill_joined(task, depth, spread, out)
            return
    for example in np.ndindex(batch):
        place = (*example, ...)
        task.fill(task.arguments([a[place] for a in spread]), [a[place] for a in out])


def _batched_names(task: Task) -> set[str]:
    definition = task.op._definition
    return {*definition.per_sample, *definition.per_region, INCOMING}


def _can_join(
    task: Task, depth: int, inputs: Sequence[Array], spread: Sequence[Array], out: Sequence[Array]
) -> bool:
    """Tell whether the examples can be joined into one batch of the op's own."""
    definition, batched = task.op._definition, _batched_names(task)
    # The gradient of a weight is a sum over the op's batch, but each example needs its own.
    if not definition.per_sample or task.updated or not batched.issuperset(task.wrt):
        return False
    if any(None in spec.shape for spec in leaves(task.outputs)):
        return False
    copied = 0
    for name, given, whole in zip(task.owners, inputs, spread, strict=True):
        if name not in batched and math.prod(given.shape[:depth]) > 1:
            return False
        copied += whole.nbytes - given.nbytes if name in batched else 0
    if copied > max(_SCRATCH, sum(array.nbytes for array in (*inputs, *out))):
        return False
    if definition.elementwise:
        return True
    samples = [a for n, a in zip(task.owners, spread, strict=True) if n in definition.per_sample]
    sizes = {array.shape[depth : depth + 1] for array in samples}
    # A plugin's arrays may broadcast against each other, so that axis 0 is not the batch of all.
    aligned = definition.built_in or len({array.ndim for array in samples}) == 1
    has_constant = any(task.constants.get(name) is not None for name in batched)
    return aligned and not has_constant and len(sizes) == 1 and () not in sizes


def _fill_joined(task: Task, depth: int, spread: Sequence[Array], out: Sequence[Array]) -> None:
    definition, batched = task.op._definition, _batched_names(task)
    count = math.prod(out[0].shape[:depth])
    rank = max((spec.ndim for spec in leaves(task.outputs)), default=0)

    def joined(array: Array) -> Array:
        shape = array.shape[depth:]
        if definition.elementwise:  # The examples go before every axis that broadcasts.
            return array.reshape(count, *[1] * (rank - len(shape)), *shape)
        return array.reshape(count * shape[0], *shape[1:])

    first = (*[0] * depth, ...)
    pairs = zip(task.owners, spread, strict=True)
    arguments = task.arguments([joined(a) if name in batched else a[first] for name, a in pairs])
    if definition.per_region:
        arguments[definition.per_region[0]] = _samples_of_regions(task, arguments, count)
    task.fill(arguments, list(map(joined, out)))


def _samples_of_regions(task: Task, arguments: Arguments, count: int) -> Array:
    """Return each region's sample in the joined batch, given its sample in its own example."""
    definition = task.op._definition
    samples = len(leaves(arguments[definition.per_sample[0]])[0]) // count
    regions = len(leaves([arguments[name] for name in definition.per_region])[0]) // count
    own = arguments[definition.per_region[0]]
    own = np.zeros(count * regions, np.int64) if own is None else own.astype(np.int64)
    if ((own < 0) | (own >= samples)).any():
        raise IndexError("a region would be read from another example")
    return own + np.repeat(np.arange(count) * samples, regions)
