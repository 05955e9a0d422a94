"""opdeck's ops as functions that the `autograd` package can differentiate."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ..core.arrays import Array
from ..core.autodiff import floating_outputs
from ..core.definition import Arguments
from ..core.dtypes import is_float
from ..core.errors import INPUT_ERRORS, raise_named
from ..core.op import Op
from ..core.tree import leaves, map_leaves
from ._extras import needing
from ._wrapped import Wrapped

with needing("autograd"):
    import autograd.numpy
    from autograd.builtins import SequenceBox
    from autograd.extend import defjvp_argnums, defvjp_argnums, primitive
    from autograd.tracer import getval, isbox

__all__ = ["wrap"]

_Pullback: TypeAlias = Callable[..., tuple[Array, ...]]


def wrap(op: Op[..., Any] | str) -> Callable[..., Any]:
    """Return an op, or the op of that name, as a function that `autograd` can differentiate.

    It takes the op's arguments and gives its result. An argument for which the op has no gradient,
    such as `roi_average_align`'s boxes, counts as a constant, and so does an integer result. Arrays
    that the op updates are still updated in place.
    """
    return _Function(op)


class _Function(Wrapped):
    def __call__(self, /, *arrays: Any, **options: Any) -> Any:
        definition = self._op._definition
        try:
            bound = zip(definition.arrays, definition.bind_arrays(arrays, options), strict=True)
            named = {name: _opened(value, name in definition.lists) for name, value in bound}
            return _call(self._op, named, {name: getval(value) for name, value in options.items()})
        except INPUT_ERRORS as error:
            raise_named(definition.name, error)


def _opened(value: Any, is_list: bool) -> Any:
    """Return an argument as one array or as a plain list of them: a traced list is neither."""
    items = list(value) if isinstance(value, SequenceBox) else value
    if not isinstance(items, (list, tuple)):
        return value
    if is_list:
        return [_opened(item, False) for item in items]
    return autograd.numpy.array(items) if any(map(isbox, leaves(items))) else value


def _is_mask(array: Any) -> bool:
    return isbox(array) and bool(np.asarray(getval(array)).dtype == bool)


def _call(op: Op[..., Any], named: Arguments, options: Arguments) -> Any:
    """Run an op as one node of the graph, so that one backward call serves all its arguments."""
    definition, gradient = op._definition, op._definition.gradient
    arrays = [
        map_leaves(getval, value) if name in definition.lists else getval(value)
        for name, value in named.items()
    ]
    # An op with no gradient still joins the graph, to refuse one rather than give zeros.
    moving = [
        (name, array)
        for name, array in definition.each_array(named)
        if not gradient or (name in gradient.wrt and not _is_mask(array))
    ]
    wrt = tuple(dict.fromkeys(name for name, array in moving if isbox(array)))
    if not wrt:
        return op(*arrays, **options)
    if "out" in options:
        raise TypeError("out cannot be given beside an array that autograd is tracing")
    for name in definition.for_call(arrays, options).mutates:
        if name in wrt:
            raise TypeError(
                f"{name} is updated in place, but autograd is tracing it: update it outside the "
                "function that is differentiated"
            )
    if gradient:
        result, pullback = op.vjp(*arrays, wrt=wrt, **options)
    else:
        result, pullback = op(*arrays, **options), None
    parents = [array for name, array in moving if name in wrt]
    return _traced(op.name, result, pullback, parents)


def _traced(name: str, result: Any, pullback: _Pullback | None, parents: list[Any]) -> Any:
    """Return a result whose floating-point arrays lead back to `parents`."""
    floating = floating_outputs(result)
    parts = leaves(floating)
    if not parts:
        return result
    # autograd adds the gradient of a tuple's item to zeros, which a lone array can do without.
    is_lone = len(parts) == 1
    nesting = map_leaves(lambda _: True, floating)

    def backward(incoming: Any) -> list[Array]:
        if pullback is None:
            raise TypeError(f"{name}: it has no gradient")
        rest = iter([incoming] if is_lone else incoming)
        return leaves(pullback(*map_leaves(lambda _: next(rest), nesting)))

    node = _node(*parents, name=name, value=parts[0] if is_lone else (*parts,), backward=backward)
    boxes = iter([node] if is_lone else node)
    return map_leaves(lambda part: next(boxes) if is_float(part.dtype) else part, result)


def _value_of(*parents: Any, value: Any, **_: Any) -> Any:
    return value


def _reverse(
    positions: Sequence[int], _: Any, parents: Sequence[Any], node: Arguments
) -> Callable[[Any], list[Array]]:
    name, backward = node["name"], node["backward"]
    is_nested = any(map(isbox, parents))  # An outer derivative is tracing them too.

    def vjp(incoming: Any) -> list[Array]:
        if is_nested or any(map(isbox, leaves(incoming))):
            raise NotImplementedError(f"{name}: it has no second derivative")
        gradients = backward(incoming)
        return [gradients[position] for position in positions]

    return vjp


def _forward(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        f"{arguments[-1]['name']}: it has no forward-mode derivative: use grad or make_vjp"
    )


_node = primitive(_value_of)
defvjp_argnums(_node, _reverse)
defjvp_argnums(_node, _forward)
