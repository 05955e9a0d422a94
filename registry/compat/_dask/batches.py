"""Calls whose Dask arrays are chunked along the batch alone."""

from functools import partial
from typing import Any

import numpy as np

from ...core.definition import Arguments
from ...core.tree import leaves
from .calls import LazyCall, run_op
from .chunks import is_lazy, ranges_of
from .graph import Block, Task
from .rows import checked_regions, groups_of, in_order


def run(call: LazyCall) -> Any:
    """Run the op once for each block of samples, or for each that has a region."""
    definition, graph, samples = call.definition, call.graph, ranges_of(call.batch)
    split = list(definition.each_array(_per_sample(call)))
    regions = [name for name in definition.per_region if call.named[name] is not None]
    names = [name for name, _ in split] + regions
    function, fixed = partial(run_op, call.op, names), graph.constant(call.fixed(*names))

    def block(number: int, *rows: Any) -> Task:
        inputs = [graph.window(a, [samples[number], *map(range, a.shape[1:])]) for _, a in split]
        return graph.add("block", function, fixed, *inputs, *map(graph.constant, rows))

    if not definition.per_region:
        blocks: dict[Block, Task] = {(number,): block(number) for number in range(len(samples))}
        return call.results(blocks, lambda spec: [call.batch, *((n,) for n in spec.shape[1:])])

    index, on_host = definition.per_region[0], checked_regions(call)
    rows = {name: call.as_array(name, call.named[name]) for name in regions}
    count = len(next(iter(rows.values())))
    images = on_host[index].astype(np.int64) if index in rows else np.zeros(count, np.int64)
    owners = np.searchsorted([part.stop for part in samples], images, side="right")
    if index in rows:
        starts = np.array([part.start for part in samples])
        rows[index] = np.asarray(images - starts[owners], like=rows[index])
    groups = [(own, int(owners[own[0]])) for own in groups_of(owners[:, None])]
    groups = groups or [(np.arange(0), 0)]
    return in_order(call, [(own, block(n, *(a[own] for a in rows.values()))) for own, n in groups])


def _per_sample(call: LazyCall) -> Arguments:
    """Return the arguments that have the batch as axis 0. The others broadcast against them."""
    definition, specs, batch = call.definition, call.checked.specs, sum(call.batch)
    candidates = leaves([specs[name] for name in definition.per_sample])
    rank = max(spec.ndim for spec in candidates)
    size = max(spec.shape[0] for spec in candidates if spec.ndim == rank)
    # Of the built-in ops, only the elementwise ones broadcast. Another's arrays can differ in rank.
    broadcasts = definition.elementwise or not definition.built_in
    whole = rank, batch
    split: Arguments = {}
    for name in definition.per_sample:
        value, spec = call.named[name], specs[name]
        if name in definition.lists:
            split[name] = [call.as_array(name, item) for item in value]
        elif broadcasts and is_lazy(value) and (spec.ndim, batch) != (rank, size):
            raise ValueError(
                f"{name} is a Dask array of shape {spec.shape}, but it is broadcast along the "
                "result's axis 0: use .compute()"
            )
        elif value is not None and (not broadcasts or (spec.ndim, *spec.shape[:1]) == whole):
            split[name] = call.as_array(name, value, spec)
    return split
