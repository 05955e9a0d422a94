"""Dividing a result into tiles, each of which is made from a window of the input."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask

from ...core.arrays import Spec
from ...core.tree import leaves
from ...ops.common.layout import join_shape, split_shape
from . import halos
from .calls import LazyCall, nth_leaf
from .chunks import Chunks, is_lazy, ranges_of
from .graph import Graph, Task, cut


class Span(NamedTuple):
    """One tile, along one axis.

    Attributes:
        results: Those that the tile holds.
        pixels: The window of the input that they are made from.
        made: The results that the op gives on that window, which include the tile's.
    """

    results: range
    pixels: range
    made: range


class Tiling(NamedTuple):
    """How to make any window of a call's results.

    Attributes:
        spans: For each spatial axis, returns the span for a range of results.
        inputs: The arrays to take windows of, each with the getter of its range from a span.
        fixed: What else every tile needs.
        function_for: Takes some samples and their spans. Returns the function that makes the
            results from `fixed` and the inputs' windows.
    """

    spans: Sequence[Callable[[range], Span]]
    inputs: Sequence[tuple[Any, Callable[[Span], range]]]
    fixed: Any
    function_for: Callable[[range, Sequence[Span]], Callable[..., Any]]


def in_layout(call: LazyCall, batch: Any, channels: Any, spatial: Sequence[Any]) -> tuple[Any, ...]:
    """Put something for each axis into the order of the call's arrays."""
    return join_shape(batch, channels, spatial, call.channels_last)


def spatial_of(call: LazyCall, each_axis: Sequence[Any]) -> tuple[Any, ...]:
    """Pick the spatial axes' items."""
    return split_shape(tuple(each_axis), call.channels_last)[2]


def cuts_of(call: LazyCall, array: Any) -> list[list[int]]:
    """Return where an array's chunks meet, on each spatial axis."""
    chunks = array.chunks if is_lazy(array) else [(size,) for size in array.shape]
    return [list(itertools.accumulate(own[:-1])) for own in spatial_of(call, chunks)]


def window_of(call: LazyCall, array: Any, samples: range, spatial: Sequence[range]) -> Any:
    """Return the ranges for a window of some samples, with all their channels."""
    channels = range(split_shape(array.shape, call.channels_last)[1])
    return in_layout(call, samples, channels, spatial)


def tiled(call: LazyCall, tiling: Tiling, tiles: Sequence[Sequence[range]]) -> Any:
    """Return the call's arrays, given the ranges of results that divide each spatial axis."""
    recipes, readers, blocks = [], [], {}
    for array, _ in tiling.inputs:
        recipe, halo = halos.recipe_for(array), None
        if recipe:
            recipes.append(recipe)
            halo = partial(recipe.task_for, call.graph) if halos.are_afresh(array) else None
        readers.append(partial(call.graph.window, array, halo=halo))
    axes = [list(map(span, own)) for span, own in zip(tiling.spans, tiles, strict=True)]
    for number, samples in enumerate(ranges_of(call.batch)):
        for numbered in itertools.product(*map(enumerate, axes)):
            place, spans = zip(*numbered, strict=True)
            task = _task_for(call, tiling, call.graph, readers, samples, spans)
            blocks[in_layout(call, number, 0, place)] = call.graph.add("tile", *task)
    for block, key in blocks.items():
        call.graph.follow_rereads(key, block)
    spatial = [tuple(map(len, own)) for own in tiles]

    def chunks_of(spec: Spec) -> Sequence[Chunks]:
        return in_layout(
            call, call.batch, split_shape(spec.shape, call.channels_last)[1:2], spatial
        )

    results = call.results(blocks, chunks_of)
    # A plugin's op may be costly or random, and an annotation can say where an op must run.
    if len(recipes) == len(readers) and call.definition.built_in and not dask.get_annotations():
        ops = 1 + sum(recipe.ops for recipe in recipes)
        for number, result in enumerate(leaves(results)):
            task_for = partial(_afresh, call, tiling, recipes, number)
            halos.remember(result, halos.Recipe(ops, task_for))
    return results


def _task_for(
    call: LazyCall,
    tiling: Tiling,
    graph: Graph,
    readers: Sequence[Callable[[Sequence[range]], Task]],
    samples: range,
    spans: Sequence[Span],
) -> tuple[Any, ...]:
    windows = [
        read(window_of(call, array, samples, list(map(range_of, spans))))
        for read, (array, range_of) in zip(readers, tiling.inputs, strict=True)
    ]
    return (
        tiling.function_for(samples, spans),
        graph.shared(call.graph.token, tiling.fixed),
        *windows,
    )


def _afresh(
    call: LazyCall,
    tiling: Tiling,
    recipes: Sequence[halos.Recipe],
    number: int,
    graph: Graph,
    window: Sequence[range],
) -> Task:
    """Return a task in a later call's graph, for a window of one of this call's results."""
    samples, spatial = window[0], spatial_of(call, window)
    channels = window[-1 if call.channels_last else 1]
    readers = [partial(recipe.task_for, graph) for recipe in recipes]
    spans = [span(results) for span, results in zip(tiling.spans, spatial, strict=True)]
    task = partial(nth_leaf, number), _task_for(call, tiling, graph, readers, samples, spans)
    whole = [slice(None)] * len(spans)
    index = in_layout(call, slice(None), slice(channels.start, channels.stop), whole)
    return partial(cut, index), task
