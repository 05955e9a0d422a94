"""Dividing a result into tiles, each of which is made from a window of the input."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.arrays import Spec
from ...ops.common.layout import join_shape, split_shape
from .calls import LazyCall
from .chunks import Chunks, is_lazy, ranges_of
from .graph import Task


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


def window_of(call: LazyCall, array: Any, samples: range, spatial: Sequence[range]) -> Task:
    """Return a task for a window of some samples, with all their channels."""
    channels = range(split_shape(array.shape, call.channels_last)[1])
    return call.graph.window(array, in_layout(call, samples, channels, spatial))


def tiled(
    call: LazyCall,
    axes: Sequence[Sequence[Span]],
    task_for: Callable[[range, Sequence[Span]], Task],
) -> Any:
    """Return the call's arrays, given each axis's spans, and the task for some samples' tile."""
    blocks = {}
    for number, samples in enumerate(ranges_of(call.batch)):
        for numbered in itertools.product(*map(enumerate, axes)):
            place, spans = zip(*numbered, strict=True)
            blocks[in_layout(call, number, 0, place)] = task_for(samples, spans)
    spatial = [tuple(len(span.results) for span in spans) for spans in axes]

    def chunks_of(spec: Spec) -> Sequence[Chunks]:
        return in_layout(
            call, call.batch, split_shape(spec.shape, call.channels_last)[1:2], spatial
        )

    return call.results(blocks, chunks_of)
