"""Calls on Dask arrays, which run block by block."""

from collections.abc import Sequence
from typing import Any

from ...core.op import Op
from . import batches, regions, resizing, windows
from .calls import LazyCall
from .chunks import check_chunks


def call(op: Op[..., Any], arrays: Sequence[Any], out: Any, options: dict[str, Any]) -> Any:
    """Check a call as far as can be done without computing, and return its result as Dask's."""
    if out is not None:
        raise TypeError("out cannot be given with a Dask array: use dask.array.store")
    definition = op._definition
    named = dict(zip(definition.arrays, arrays, strict=True))
    spatially = next((way for way in (windows, resizing, regions) if way.serves(definition)), None)
    is_tiled = check_chunks(definition, named, options, can_tile=spatially is not None)
    return (spatially if spatially and is_tiled else batches).run(LazyCall(op, named, options))
