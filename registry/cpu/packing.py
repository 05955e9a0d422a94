"""The packed forms of frozen arrays, which spare a kernel from packing its weights at each call."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..core.arrays import Array, Spec
from ..core.frozen import derived_form
from .builds import requested_build

_MOST_MET = 256  # Layers of one shape.


class Deferred(NamedTuple):
    """A look-up that a replay has to make at each call: one plan serves frozen and plain arrays."""

    array: Spec
    pack: Callable[..., Any]
    settings: tuple[Hashable, ...]

    def finder(self) -> Callable[[Array], Any]:
        """Return `packed_form` for one plan's arrays, made quick for those that it has met."""
        _, pack, settings = self
        met: dict[int, tuple[Callable[[], Any], Callable[[], Any]]] = {}

        def find(array: Array) -> Any:
            known = met.get(id(array))
            if known and known[0]() is array and (packed := known[1]()) is not None:
                return packed
            packed = packed_form(array, pack, *settings)
            if packed is not None:
                if len(met) >= _MOST_MET:
                    met.clear()
                met[id(array)] = weakref.ref(array), weakref.ref(packed)
            return packed

        return find


def packed_form(array: Array, pack: Callable[..., Any], *settings: Hashable) -> Any:
    """Return `pack(array, *settings)` for a frozen array, working it out once; otherwise None.

    `pack` is a module's function, whose result depends only on its arguments and on the build. It
    returns new arrays, and no view of `array`. A kernel that is replayed must pass this function's
    result, which must be one array, to its entry point as it is.
    """
    if isinstance(array, Spec):
        return Deferred(array, pack, settings)
    key = (pack, settings, requested_build())
    return derived_form(array, key, functools.partial(pack, array, *settings))
