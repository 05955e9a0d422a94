"""Making halos afresh from the store, so that a worker's memory does not grow with the image.

A halo that is cut from its chunk keeps that chunk in memory until the chunk's own tile has run. In
the order that Dask takes, that is several rows of chunks. So the halos of a wide array come from a
second read of the store. If the array is an op's result, the op runs again on such halos.
"""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask

from .chunks import is_lazy
from .graph import Graph, Task
from .rereading import is_stored

_LEAST_ROW_BYTES = 16 << 20
_MOST_OPS = 4  # Each is a call for every halo, where a tile is only one.


class Recipe(NamedTuple):
    """How to make any window of an array without its own chunks.

    Attributes:
        ops: How many calls that takes.
        task_for: Adds what a window needs to a graph, and returns its task.
    """

    ops: int
    task_for: Callable[[Graph, Sequence[range]], Task]


# By the result's id, since arrays cannot be hashed, and its name, which an assignment changes.
_recipes: dict[tuple[int, str], Recipe] = {}


def are_afresh(array: Any) -> bool:
    """Tell whether an array's halos are to be made by its recipe."""
    wanted = dask.config.get("opdeck.reread-halos", None)
    if wanted is not None and not isinstance(wanted, bool):
        raise TypeError(f"opdeck.reread-halos is {wanted!r}, but must be True, False or None")
    if not is_lazy(array) or max(array.numblocks[1:], default=1) == 1:
        return False
    if wanted is None:
        rows = array.numblocks[0] * max(array.numblocks[1:])
        wanted = math.prod(array.shape) * array.dtype.itemsize >= rows * _LEAST_ROW_BYTES
    return bool(wanted) and recipe_for(array) is not None


def remember(result: Any, recipe: Recipe) -> None:
    """Keep a result's recipe for as long as the result lives, unless it takes too many calls."""
    if recipe.ops <= _MOST_OPS:
        _recipes[id(result), result.name] = recipe
        weakref.finalize(result, _recipes.pop, (id(result), result.name))


def recipe_for(array: Any) -> Recipe | None:
    """Return the recipe for an array as it is now, if it has one."""
    if is_lazy(array):
        if not is_stored(array):
            return _recipes.get((id(array), array.name))
        array = copy.copy(array)  # Its owner may assign to it.
    return Recipe(0, lambda graph, window: graph.window(array, window, again=True))
