"""Reading a stored array's chunks a second time, under other keys."""

import operator
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from dask.core import flatten

_READS = frozenset({"getter", "getter_nofancy", "getter_inline"})  # Dask's own functions.
# The steps that often follow a read, and cost little beside it.
_CHEAP_IN_DASK = frozenset({"getitem", "astype"})
_CHEAP = (
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(np.add, np.subtract, np.multiply, np.divide, np.transpose, np.swapaxes),
)
_MOST_STEPS = 16


def _name_in_dask(function: Any) -> str | None:
    is_dasks = str(getattr(function, "__module__", "")).startswith("dask.")
    return getattr(function, "__name__", None) if is_dasks else None


def _is_cheap(task: Any) -> bool:
    function = getattr(task, "func", None)
    is_alias = function is None and hasattr(task, "target")
    return (
        is_alias or _name_in_dask(function) in _CHEAP_IN_DASK or any(function is f for f in _CHEAP)
    )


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

    def key_for(self, key: Hashable, steps: int = 0) -> Hashable:
        """Return the key of a chunk's copy, or its own if it is not simply read from a store."""
        if key not in self._keys:
            self._keys[key] = self._copy(key, steps) if steps <= _MOST_STEPS else key
        return self._keys[key]

    def made_for(self, key: Hashable) -> Hashable:
        """Return the key of a chunk's copy if one has been made, and otherwise None."""
        return None if (copy := self._keys.get(key)) == key else copy

    def _copy(self, key: Hashable, steps: int) -> Hashable:
        task = self._graph.get(key)
        if not hasattr(task, "substitute"):  # It is data, or a task in the form of a tuple.
            return key
        needs = sorted(task.dependencies, key=str) if _is_cheap(task) else ()
        renamed = {need: copy for need in needs if (copy := self.key_for(need, steps + 1)) != need}
        if not (renamed or _name_in_dask(getattr(task, "func", None)) in _READS):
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
