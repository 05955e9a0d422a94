"""Holds an op that is declared `per_sample` to its claim: that a sample stands alone."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.autodiff import floating_outputs, run_forward
from ..core.definition import Arguments, Definition, Generator
from ..core.dispatch import REFERENCE
from ..core.dtypes import is_float
from ..core.errors import MismatchError
from ..core.op import Op
from ..core.tree import leaves, map_leaves
from ..core.verification import difference_by_the_largest, first_difference
from .cases import arrays_of, fresh, is_taken, map_arrays, outputs_of
from .runs import outcome

_CROWD = 41  # Samples in a larger batch: past any vector's lanes, and a multiple of none.
_CROWD_ELEMENTS = 2**19


class _Batch(NamedTuple):
    """A call that is made of another's samples.

    Attributes:
        words: How it differs, for an error message.
        arguments: The call.
        samples: For each of its samples, the position in the other call.
        rows: Likewise, for each row of its result.
        kept: Which of its samples are to give what they gave there.
        kept_rows: Likewise, of its rows.
    """

    words: str
    arguments: Arguments
    samples: Array
    rows: Array
    kept: Array
    kept_rows: Array


def check_independence(
    forward: Op[..., Any],
    backward: Op[..., Any] | None,
    arguments: Arguments,
    rng: Generator,
    exact: bool,
) -> None:
    """Require a sample's result and gradients to be the same whatever else is in the batch.

    With `exact` they must have the same bits, and otherwise be the same but for rounding.
    """
    definition = forward._definition
    batched = _batched(definition, arguments)
    if not batched:
        return
    specs = outputs_of(definition, arguments)
    if not all(spec.ndim for spec in leaves(specs)):
        raise MismatchError("the result has no axis 0, which per_sample says is the batch")
    outputs = floating_outputs(specs)
    if any(None in spec.shape for spec in leaves(outputs)):
        backward = None
    incoming = backward and map_leaves(
        lambda spec: rng.standard_normal(spec.shape).astype(spec.dtype), outputs
    )

    def run(call: Arguments, gradients: Any) -> tuple[list[Array], list[Array]]:
        if not (backward and gradients):
            return outcome(forward, call), []
        return outcome(forward, call), _gradients(backward, call, gradients, batched)

    def require(part: str, words: str, got: Array, wanted: Array) -> None:
        if exact:
            fault = first_difference(got, wanted, 0, 0)
        else:
            fault = difference_by_the_largest(got, wanted, 2 * definition.tolerance, 0)
        if fault:
            raise MismatchError(f"it is declared per_sample, but a sample's {part} changes {words}")

    results, gradients = run(arguments, incoming)
    made = len(leaves(specs))
    for batch in _other_batches(definition, arguments, batched, larger=exact):
        pick = functools.partial(_rows_of, rows=batch.rows, kept=batch.kept_rows)
        other_results, other_gradients = run(batch.arguments, map_leaves(pick, incoming))
        for got, all_rows in zip(other_results[:made], results, strict=False):
            wanted = all_rows[batch.rows[batch.kept_rows]]
            require("result", batch.words, got[batch.kept_rows], wanted)
        for got, all_samples in zip(other_gradients, gradients, strict=True):
            wanted = all_samples[batch.samples[batch.kept]]
            require("gradient", batch.words, got[batch.kept], wanted)


def _batched(definition: Definition, arguments: Arguments) -> list[str]:
    """Name the arrays that have a row for each sample: none, if there are no samples."""
    shapes = {n: a.shape for n in definition.per_sample for a in leaves(arguments.get(n))}
    if definition.elementwise:
        whole = np.broadcast_shapes(*shapes.values())
        shapes = {n: s for n, s in shapes.items() if (len(s), s[:1]) == (len(whole), whole[:1])}
    return [name for name, shape in shapes.items() if shape and shape[0]]


def _rows_of(array: Array, rows: Array, kept: Array) -> Array:
    """Copy some rows, with NaN for those that are not `kept`."""
    picked = array[rows]
    if is_float(array.dtype):
        picked[~kept] = np.nan
    return picked


def _gradients(
    backward: Op[..., Any], arguments: Arguments, incoming: list[Any], batched: list[str]
) -> list[Array]:
    """Run the backward op, and list the gradients of the arrays in `batched`."""
    definition = backward._definition.forward
    assert definition
    assert definition.gradient
    gradient = definition.gradient
    complete = dict.fromkeys(definition.arrays) | definition.options | arguments
    if gradient.forward:
        reference: Op[..., Any] = Op(definition, "cpu", REFERENCE)
        complete = run_forward(definition, reference, fresh(definition, complete))[1]
    computed = outcome(backward, dict(zip(gradient.incoming, incoming, strict=True)) | complete)
    owners = [name for name in gradient.wrt for _ in leaves(complete[name])]
    return [array for name, array in zip(owners, computed, strict=True) if name in batched]


def _other_batches(
    definition: Definition, arguments: Arguments, batched: list[str], larger: bool
) -> Iterator[_Batch]:
    """Yield the last sample alone, then beside NaN, and then all of them in a larger batch."""
    count = len(leaves(arguments[batched[0]])[0])

    def picking(words: str, samples: Array, kept: Array) -> _Batch:
        call = map_arrays(
            definition, arguments, lambda n, a: _rows_of(a, samples, kept) if n in batched else a
        )
        if not definition.per_region:
            return _Batch(words, call, samples, samples, kept, kept)
        index, *others = definition.per_region
        owners = arguments.get(index)
        owners = np.zeros(len(arguments[others[0]]), int) if owners is None else owners
        rows, places = np.nonzero(owners[:, None] == samples)
        call |= {name: arguments[name][rows] for name in others} | {index: places}
        return _Batch(words, call, samples, rows, kept, kept[places])

    last = count - 1
    batches = [
        picking("when it is alone", np.array([last]), np.array([True])),
        picking("beside NaN", np.array([0, last, 0]), np.array([False, True, False])),
    ]
    elements = sum(array.size for array in arrays_of(definition, arguments))
    crowd = min(_CROWD, _CROWD_ELEMENTS * count // max(elements, 1))
    if larger and crowd > count:
        batches.append(picking(f"among {crowd}", np.arange(crowd) % count, np.ones(crowd, bool)))
    return (batch for batch in batches if is_taken(definition, batch.arguments))
