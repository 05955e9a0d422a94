"""An op's forward and backward pass, as pure functions from NumPy arrays to NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.autodiff import floating_outputs
from ...core.definition import Arguments
from ...core.op import Op
from ...core.tree import leaves, map_leaves
from .._pullbacks import pull_back

INCOMING = "incoming gradients"
"""The name of the list argument that a backward pass has besides the op's. No parameter has it."""


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """One pass of one call, apart from the arrays that JAX holds, which are its inputs.

    Attributes:
        op: The op.
        constants: The arguments that are not inputs: options, None, Python numbers and lists.
        owners: The name of the argument that each input is, or is in.
        updated: The arguments that the op updates, in the signature's order.
        outputs: The Specs of the op's result, nested as it is.
        results: What the task gives, in JAX's dtypes. Forward, that is the op's result and then the
            updated arrays; backward, the gradients.
        wrt: For a backward pass, the arguments whose gradients it gives.
    """

    op: Op[..., Any]
    constants: Arguments
    owners: tuple[str, ...]
    updated: tuple[str, ...]
    outputs: Any
    results: tuple[Spec, ...]
    wrt: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"{self.op.name}_backward" if self.wrt else self.op.name

    def arguments(self, inputs: Sequence[Any]) -> Arguments:
        """Return every argument by name, with `inputs` in their places."""
        named, lists = dict(self.constants), (*self.op._definition.lists, INCOMING)
        for name, value in zip(self.owners, inputs, strict=True):
            named[name] = [*named.get(name, ()), value] if name in lists else value
        return named

    def aliases(self) -> dict[int, int]:
        """Map each input that is updated to the result that holds its new value."""
        state = [n for n, name in enumerate(self.owners) if name in self.updated and not self.wrt]
        return {n: m for m, n in enumerate(state, start=len(self.results) - len(state))}

    def fill(self, arguments: Arguments, out: Sequence[Array]) -> None:
        """Write the results to `out`, padding those whose size depends on the data."""
        for target, result in zip(out, self.run(arguments, out), strict=True):
            if result is target:
                continue
            if result.shape == target.shape:
                target[...] = result
            else:
                target[: len(result)] = result
                target[len(result) :] = -1 if target.dtype.kind == "i" else 0

    def run(self, arguments: Arguments, out: Sequence[Array] = ()) -> list[Array]:
        """Return the results, which are in `out` where the op can write there itself."""
        definition = self.op._definition
        inputs = (name for name in definition.varying if name in self.owners)
        arguments = arguments | {name: arguments[name].item() for name in inputs}
        state = [arguments[name] for name in self.updated]
        targets = iter(out[len(out) - len(leaves(state)) :] if out and not self.wrt else ())
        state = map_leaves(lambda array: _copy(array, next(targets, None)), state)
        arguments |= zip(self.updated, state, strict=True)
        if self.wrt:
            return self._pull_back(arguments.pop(INCOMING), arguments)
        lone = self.outputs
        if out and isinstance(lone, Spec) and None not in lone.shape and lone.dtype == out[0].dtype:
            arguments["out"] = out[0]
        return leaves([self.op(**arguments), state])

    def _pull_back(self, incoming: list[Array], arguments: Arguments) -> list[Array]:
        if any(None in spec.shape for spec in leaves(self.outputs)):  # The padding has no gradient.
            copies = {name: map_leaves(np.copy, arguments[name]) for name in self.updated}
            results = leaves(floating_outputs(self.op(**arguments | copies)))
            pairs = zip(incoming, results, strict=True)
            incoming = [dy[: len(y)] if y.ndim else dy for dy, y in pairs]
        gradients = pull_back(self.op, arguments, self.outputs, incoming, self.wrt)
        return leaves(list(gradients.values()))


def _copy(array: Array, target: Array | None) -> Array:
    """Return `array`'s values in `target`, which XLA may have made the same memory, or anew."""
    if target is None:
        return array.copy()
    if not np.may_share_memory(array, target):
        target[...] = array
    return target
