"""Reading a stored array's chunks a second time, under other keys."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from dask.core import flatten, get_dependencies
from dask.utils import funcname

# Dask's functions for a read, and for the steps that often follow one and cost little beside it.
_READS = frozenset({"getter", "getter_nofancy", "getter_inline"})
_CHEAP = frozenset({"getitem", "transpose", "astype", "add", "sub", "mul", "truediv"})


class Rereads:
    """Copies of the tasks that read a Dask array's chunks.

    Args:
        array: The array.
        token: Tells the copies from those of any other call.

    Attributes:
        tasks: The copies.
    """

    def __init__(self, array: Any, token: str) -> None:
        self._array, self._token = array, token
        self._keys: dict[Hashable, Hashable] = {}
        self.tasks: dict[Hashable, Any] = {}

    @cached_property
    def _graph(self) -> Any:
        graph = self._array.__dask_graph__()
        # A copy would lose its annotations, which can say where it must run.
        layers = getattr(graph, "layers", {}).values()
        return {} if any(layer.annotations for layer in layers) else graph

    def key_for(self, key: Hashable) -> Hashable:
        """Return the key of a chunk's copy, or its own if it is not simply read from a store."""
        if key not in self._keys:
            self._keys[key] = self._copy(key)
        return self._keys[key]

    def _copy(self, key: Hashable) -> Hashable:
        task = self._graph.get(key)
        is_task = hasattr(task, "func") and hasattr(task, "substitute")  # And not a plain tuple.
        function = funcname(task.func) if is_task else None
        needs = get_dependencies(self._graph, key) if function in _CHEAP else ()
        renamed = {need: copy for need in needs if (copy := self.key_for(need)) != need}
        if not (renamed or function in _READS):
            return key
        name, *block = key if isinstance(key, tuple) else [key]
        new = (f"reread-{name}-{self._token}", *block)
        self.tasks[new] = task.substitute(renamed, key=new)
        return new

    def layers(self) -> set[str]:
        """Name the layers of the array's graph that the copies still need, such as the store's."""
        needs = {key for task in self.tasks.values() for key in task.dependencies} - set(self.tasks)
        layers = getattr(self._graph, "layers", {}) if needs else {}
        return {name for name, layer in layers.items() if needs & layer.get_output_keys()}


def is_stored(array: Any) -> bool:
    """Tell whether a Dask array's chunks are simply read from a store, going by its first."""
    key = next(flatten(array.__dask_keys__()))
    return bool(Rereads(array, "").key_for(key) != key)
