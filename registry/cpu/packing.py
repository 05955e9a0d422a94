"""The packed forms of frozen arrays, which spare a kernel from packing its weights at each call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..core.arrays import Array, Spec
from ..core.frozen import derived_form
from .builds import requested_build


class Deferred(NamedTuple):
    """A look-up that a replay has to make at each call: one plan serves frozen and plain arrays."""

    array: Spec
    pack: Callable[..., Any]
    settings: tuple[Hashable, ...]


def packed_form(array: Array, pack: Callable[..., Any], *settings: Hashable) -> Any:
    """Return `pack(array, *settings)` for a frozen array, working it out once; otherwise None.

    `pack` is a module's function, whose result depends only on its arguments and on the build. It
    returns new arrays, and no view of `array`. A kernel that is replayed must pass this function's
    result to its entry point as it is.
    """
    if isinstance(array, Spec):
        return Deferred(array, pack, settings)
    key = (pack, settings, requested_build())
    return derived_form(array, key, functools.partial(pack, array, *settings))
