"""Walks over arguments and results, which nest arrays in tuples and lists, with None for gaps."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[..., Any], nest: Any, *alike: Any) -> Any:
    """Apply `function` to each leaf of `nest`, and to its counterparts in the nests `alike`."""
    if nest is None:
        return None
    if isinstance(nest, (tuple, list)):
        if alike:
            mapped = [map_leaves(function, *parts) for parts in zip(nest, *alike, strict=True)]
        else:  # This is on the way of every call, and twice as quick.
            mapped = [map_leaves(function, part) for part in nest]
        return mapped if isinstance(nest, list) else tuple(mapped)
    return function(nest, *alike)


def leaves(nest: Any) -> list[Any]:
    """List the leaves of `nest` in order."""
    if not isinstance(nest, (tuple, list)):
        return [] if nest is None else [nest]
    return [leaf for part in nest for leaf in leaves(part)]
