"""Results with a row for each region, which are made in groups and then put back in order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, as_array, to_host
from ...core.definition import Arguments
from ...core.tree import leaves
from .calls import LazyCall, form_of
from .graph import Block, Task, cut, join

_CHUNK_BYTES = 16 << 20

Group = tuple[Array, Task]
"""The numbers of some regions, in rising order, and the task that gives their rows."""


def checked_regions(call: LazyCall) -> Arguments:
    """Return the arrays that have a row for each region, on the host, with their values checked."""
    definition, named = call.definition, call.named
    regions = {
        name: None if named[name] is None else to_host(as_array(name, named[name]))
        for name in definition.per_region
    }
    if definition.check_values:
        forms = {name: form_of(value) for name, value in named.items()}
        definition.check_values(forms | regions | call.checked.options)
    return regions


def groups_of(keys: Array) -> Iterator[Array]:
    """Yield the numbers of each set of equal rows of a table."""
    if len(keys):
        order = np.lexsort(keys.T[::-1])
        yield from np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)))


def _cut_rows(rows: slice, result: Any) -> list[Array]:
    return [cut((rows,), array) for array in leaves(result)]


def _join_rows(count: int, places: Sequence[Array], *pieces: list[Array]) -> list[Array]:
    return [join((count, *own[0].shape[1:]), places, *own) for own in zip(*pieces, strict=True)]


def in_order(call: LazyCall, groups: Sequence[Group]) -> Any:
    """Return the call's arrays from its groups, of which there is at least one."""
    numbers = np.concatenate([rows for rows, _ in groups])
    if (np.diff(numbers) > 0).all():
        counts, tasks = [len(rows) for rows, _ in groups], [task for _, task in groups]
    else:
        counts, tasks = _shuffled(call, groups, len(numbers))
    blocks: dict[Block, Task] = {(number,): task for number, task in enumerate(tasks)}
    return call.results(blocks, lambda spec: [tuple(counts), *((n,) for n in spec.shape[1:])])


def _shuffled(call: LazyCall, groups: Sequence[Group], total: int) -> tuple[list[int], list[Task]]:
    row_bytes = sum(math.prod(s.shape[1:]) * s.dtype.itemsize for s in leaves(call.checked.outputs))
    each = max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    parts = defaultdict(list)
    for rows, task in groups:
        chunks, starts = np.unique(rows // each, return_index=True)
        for chunk, ends in zip(chunks, itertools.pairwise([*starts, len(rows)]), strict=True):
            piece = call.graph.add("rows", partial(_cut_rows, slice(*ends)), task)
            parts[chunk].append((rows[slice(*ends)] % each, piece))
    counts, tasks = [min(each, total - start) for start in range(0, total, each)], []
    for chunk, count in enumerate(counts):
        places, pieces = zip(*parts[chunk], strict=True)
        tasks.append(call.graph.add("order", partial(_join_rows, count, places), *pieces))
    return counts, tasks
