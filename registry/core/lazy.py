"""The hook for libraries of lazy arrays, whose calls an adapter turns into graphs."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .definition import Definition


class LazyLibrary(NamedTuple):
    """A library of lazy arrays. Neither it nor its adapter is imported before such an array is met.

    Attributes:
        name: What messages call it.
        module: The module that has its array type.
        array_type: That type's name.
        adapter: The module whose `call(op, arrays, out, options)` takes a call with such an array.
    """

    name: str
    module: str
    array_type: str
    adapter: str

    def call(self, op: Any, arrays: Sequence[Any], out: Any, options: Any) -> Any:
        """Hand a call to the adapter."""
        return importlib.import_module(self.adapter).call(op, arrays, out, options)


libraries: list[LazyLibrary] = []


def library_of(definition: Definition, arrays: Sequence[Any]) -> LazyLibrary | None:
    """Return the library of the lazy arrays among a call's arguments, if there are any."""
    for library in libraries:
        # Whoever holds such an array has imported its module.
        if kind := getattr(sys.modules.get(library.module), library.array_type, None):
            named = dict(zip(definition.arrays, arrays, strict=True))
            if any(isinstance(array, kind) for _, array in definition.each_array(named)):
                return library
    return None
