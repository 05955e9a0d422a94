"""A call's tasks, and the Dask arrays that they make."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from ...core.arrays import Array, DType
from .chunks import Chunks, is_lazy
from .rereading import Rereads

Task: TypeAlias = Hashable
"""A key, or a function followed by such tasks. Constants go into the function with `partial`, since
Dask would look into any others for keys."""

Slices: TypeAlias = tuple[slice, ...]
Block: TypeAlias = tuple[int, ...]

_THIN = 1 / 8  # Of a chunk.


def slices_of(window: Sequence[range]) -> Slices:
    """Return the index for a window."""
    return tuple(slice(part.start, part.stop) for part in window)


def _first(value: Any, *_: Any) -> Any:
    return value


def cut(index: Slices, array: Array) -> Array:
    """Copy a part of an array, so that the rest can be freed."""
    return array[index].copy()


def _cut_each(indices: Sequence[Slices], array: Array) -> list[Array]:
    return [cut(index, array) for index in indices]


def join(shape: Sequence[int], places: Sequence[Any], *pieces: Array) -> Array:
    """Put each piece at its place in a new array."""
    whole = np.empty_like(pieces[0], shape=shape, order="C")
    for place, piece in zip(places, pieces, strict=True):
        whole[place] = piece
    return whole


class _Source:
    """A Dask array's keys, and where its chunks begin and end."""

    def __init__(self, array: Any, rereads: Rereads) -> None:
        self.array, self.rereads = array, rereads
        self.keys = {key[1:]: key for key in flatten(array.__dask_keys__())}
        self._chunks = array.chunks
        self._edges = [[0, *itertools.accumulate(chunks)] for chunks in array.chunks]

    def share_of(self, block: Block, part: Slices) -> float:
        """Return how much of a chunk a part of it is."""
        whole = math.prod(sizes[n] for sizes, n in zip(self._chunks, block, strict=True))
        return math.prod(side.stop - side.start for side in part) / max(int(whole), 1)

    def overlaps(self, axis: int, wanted: range) -> list[tuple[int, slice | None, slice]]:
        """List the chunks in a range: each one's number, its part unless whole, and its place."""
        edges, found = self._edges[axis], []
        first = min(bisect.bisect_right(edges, wanted.start), len(edges) - 1) - 1
        for number in range(first, max(bisect.bisect_left(edges, wanted.stop), first + 1)):
            start, stop = edges[number : number + 2]
            low, high = max(start, wanted.start), min(stop, wanted.stop)
            part = None if (low, high) == (start, stop) else slice(low - start, high - start)
            found.append((number, part, slice(low - wanted.start, high - wanted.start)))
        return found


class Graph:
    """Gathers tasks under keys that depend only on the call, so that equal calls share their work.

    Args:
        name: The op's.
        token: Tells this call from any that could give another result.
    """

    def __init__(self, name: str, token: str) -> None:
        self._name, self.token = name, token
        self._tasks: dict[Hashable, Task] = {}
        self._sources: dict[int, _Source] = {}
        self._halos: dict[Task, tuple[Task, list[Slices]]] = {}
        self._shared: dict[str, Task] = {}
        self._results = itertools.count()

    def add(self, kind: str, function: Callable[..., Any], *inputs: Task) -> Task:
        """Add a task, and return its key. Dashboards group tasks by `kind`."""
        key = (f"{self._name}-{kind}-{self.token}", len(self._tasks))
        self._tasks[key] = (function, *inputs)
        return key

    def constant(self, value: Any) -> Task:
        """Add a value, which a cluster then sends to each worker only once."""
        return self.add("constant", partial(_first, value))

    def shared(self, token: str, value: Any) -> Task:
        """Add a constant only once for each token."""
        if token not in self._shared:
            self._shared[token] = self.constant(value)
        return self._shared[token]

    def window(
        self,
        array: Any,
        window: Sequence[range],
        *,
        halo: Callable[[Sequence[range]], Task] | None = None,
        again: bool = False,
    ) -> Task:
        """Return a task for a window of an array, which needs only the chunks that it overlaps.

        Args:
            array: A Dask array, or one in memory.
            window: A range for each axis.
            halo: Returns the task for a thin part of a chunk, if that is not to be cut from it.
            again: Whether to use a second read of the chunks.
        """
        if not is_lazy(array):
            return self.constant(array[slices_of(window)])
        source, pieces, places = self._source_of(array), [], []
        for overlap in itertools.product(*itertools.starmap(source.overlaps, enumerate(window))):
            block, parts, place = zip(*overlap, strict=True)
            piece = source.rereads.key_for(source.keys[block]) if again else source.keys[block]
            share = source.share_of(block, place)
            if halo and 0 < share <= _THIN:
                piece = halo([axis[part] for axis, part in zip(window, place, strict=True)])
            elif any(parts):
                piece = self._part(piece, tuple(part or slice(None) for part in parts), share)
            pieces.append(piece)
            places.append(place)
        shape = tuple(map(len, window))
        return pieces[0] if len(pieces) == 1 else (partial(join, shape, places), *pieces)

    def follow_rereads(self, key: Task, block: Block) -> None:
        """Have a task wait for its block's second reads, as its result may be stored over them."""
        reads = [
            source.rereads.made_for(source.keys.get(block)) for source in self._sources.values()
        ]
        if halos := [self._halos[read][0] for read in dict.fromkeys(reads) if read in self._halos]:
            self._tasks[key] = (_first, self._tasks[key], *halos)

    def _source_of(self, array: Any) -> _Source:
        if id(array) not in self._sources:
            self._sources[id(array)] = _Source(array, Rereads(array, self.token))
        return self._sources[id(array)]

    def _part(self, chunk: Task, index: Slices, share: float) -> Task:
        """Cut all of a chunk's thin parts in one task, as a task costs far more than they do."""
        if share > _THIN:
            return self.add("part", partial(cut, index), chunk)
        if chunk not in self._halos:
            indices: list[Slices] = []
            self._halos[chunk] = self.add("halos", partial(_cut_each, indices), chunk), indices
        key, indices = self._halos[chunk]
        indices.append(index)
        return operator.itemgetter(len(indices) - 1), key

    def array(
        self, blocks: dict[Block, Task], chunks: Sequence[Chunks], dtype: DType, like: Array
    ) -> Any:
        """Return the Dask array with a task for each block, on the device of `like`."""
        name = f"{self._name}-{self.token}{next(self._results)}"
        meta = np.empty_like(like, dtype, shape=(0,) * len(chunks))
        inputs = [source.array for source in self._sources.values()]
        rereads = [source.rereads for source in self._sources.values()]
        own = self._tasks | {key: task for some in rereads for key, task in some.tasks.items()}
        if not getattr(da, "array_expr_enabled", bool)():
            shared = f"{name}-inputs"
            below = HighLevelGraph.from_collections(shared, own, inputs)
            needs = set(below.dependencies[shared]).union(*(some.layers() for some in rereads))
            layers = {**below.layers, name: {(name, *at): task for at, task in blocks.items()}}
            graph = HighLevelGraph(layers, {**below.dependencies, shared: needs, name: {shared}})
            return da.Array(graph, name, tuple(chunks), meta=meta)

        # With query planning, an array takes a graph only as any Dask collection does: by being
        # rebuilt, with new tasks for the keys that it had.
        blank = da.empty(tuple(map(sum, chunks)), chunks=tuple(chunks), dtype=dtype)
        model = blank.map_blocks(partial(_first), name, name=name, meta=meta)
        tasks = {key: task for array in inputs for key, task in array.__dask_graph__().items()}
        tasks |= {key: blocks[key[1:]] for key in flatten(model.__dask_keys__())}
        rebuild, arguments = model.__dask_postpersist__()
        return rebuild(tasks | own, *arguments)
