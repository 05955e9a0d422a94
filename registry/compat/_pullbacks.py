"""The part of a backward pass that every autograd framework's adapter shares."""

from collections.abc import Sequence
from typing import Any

from ..core.arrays import Array
from ..core.autodiff import floating_outputs, run_forward
from ..core.definition import Arguments
from ..core.op import Op
from ..core.tree import map_leaves


def pull_back(
    op: Op[..., Any],
    arguments: Arguments,
    outputs: Any,
    incoming: Sequence[Array],
    wrt: Sequence[str],
) -> Arguments:
    """Return the gradients of the arguments in `wrt`, by name and in the signature's order.

    They have the dtype that the op computes in, which need not be their arguments'.

    Args:
        op: An op that has a gradient. Its pin holds for the backward op too.
        arguments: Every array and option, by name. If the op's `vjp` saves arrays, the op is run
            again for them, so any state that it updates must be a copy.
        outputs: The op's result, or its Specs, of which only the nesting and dtypes are read.
        incoming: The gradient of each floating-point array of the result, in a flat list.
        wrt: The names of the arguments whose gradients are wanted.
    """
    definition, gradient = op._definition, op._definition.gradient
    assert gradient
    if gradient.forward:
        arguments = run_forward(definition, op, arguments)[1]
    if "wrt" in gradient.backward.options:
        arguments = arguments | {"wrt": tuple(wrt)}
    rest = iter(incoming)
    nested = map_leaves(lambda _: next(rest), floating_outputs(outputs))
    computed = op._pinned_alike(gradient.backward)(*nested, **arguments)
    parts = computed if len(gradient.wrt) > 1 else (computed,)
    named = dict(zip(gradient.wrt, parts, strict=True))
    return {name: named[name] for name in definition.arrays if name in wrt}
