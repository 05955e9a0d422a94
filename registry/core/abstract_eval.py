"""Checking a call, and working out the form of its result, without the arrays' values."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from .arrays import Array, DType, Spec, channels_to_last
from .definition import Arguments, Definition
from .intake import Intake
from .tree import leaves, map_leaves


class AbstractCall:
    """A call whose shapes and options have been checked. It holds none of the arrays.

    Attributes:
        definition: The op.
        device: "cpu" or "cuda".
        dtypes: The arrays' own dtypes, before any conversion.
        specs: Each array argument, as a kernel will get it.
        given: Every option, as the caller wrote it or by default.
        options: Every option, normalised.
        outputs: The result's Specs, nested as it is.
        transposed: Whether the arrays are views of channels-last memory. If so, the kernel works
            on that memory, and the result is such a view too.
        kernel_options: `options`, as the kernel gets them.
        kernel_outputs: `outputs`, as the kernel fills them.
    """

    def __init__(
        self,
        definition: Definition,
        device: str,
        dtypes: Sequence[DType],
        specs: Arguments,
        options: Arguments,
    ) -> None:
        self.definition, self.device, self.dtypes, self.specs = definition, device, dtypes, specs
        self.given = definition.bind_options(options)
        self.kernel_options = self.options = definition.normalise(specs, self.given)
        self.kernel_outputs = self.outputs = definition.outputs(specs | self.options)
        self.transposed = False

    @classmethod
    def of(cls, intake: Intake, options: Arguments) -> Self:
        """Check a call whose arrays have been taken in."""
        device = intake.place.partition(":")[0]
        call = cls(intake.definition, device, intake.dtypes, intake.specs(), options)
        if not intake.contiguous and call._is_view_of_channels_last(intake.arrays):
            call.transposed = True
            call.kernel_outputs = call.map_moved_outputs(_spec_to_channels_last, call.outputs)
            if call.definition.layout:
                call.kernel_options = call.options | {"channels_last": True}
        return call

    def reshaped(self, arrays: Sequence[Any], options: Arguments) -> "AbstractCall":
        """Check a call whose arrays are contiguous, and differ from this one's in shape alone."""
        specs = self.specs.copy()
        for name, array in zip(self.specs, arrays, strict=True):
            if hasattr(array, "shape"):  # None and Python numbers keep their Specs.
                specs[name] = Spec(array.shape, specs[name].dtype)
        return AbstractCall(self.definition, self.device, self.dtypes, specs, options)

    def kernel_specs(self) -> list[Any]:
        """List the array arguments as the kernel gets them."""
        specs = list(self.specs.values())
        return self.map_moved_arrays(_spec_to_channels_last, specs) if self.transposed else specs

    def map_moved_arrays(self, move: Callable[[Any], Any], arrays: Sequence[Any]) -> list[Any]:
        """Apply `move` to those of the array arguments that differ between the layouts."""
        unmoved = self.definition.unmoved
        pairs = zip(self.specs, arrays, strict=True)
        return [array if name in unmoved else map_leaves(move, array) for name, array in pairs]

    def map_moved_outputs(self, move: Callable[[Any], Any], outputs: Any) -> Any:
        """Apply `move` to those parts of a result that differ between the layouts."""
        unmoved, forward = self.definition.unmoved, self.definition.forward
        if outputs is None or not (unmoved and forward and forward.gradient):
            return map_leaves(move, outputs)
        pairs = zip(forward.gradient.wrt, outputs, strict=True)
        return tuple(part if name in unmoved else map_leaves(move, part) for name, part in pairs)

    def _is_view_of_channels_last(self, arrays: Sequence[Any]) -> bool:
        deciding = self._arrays_that_decide_layout(dict(zip(self.specs, arrays, strict=True)))
        return any(not a.flags.c_contiguous for a in deciding) and all(
            channels_to_last(a).flags.c_contiguous for a in deciding
        )

    def _arrays_that_decide_layout(self, named: Arguments) -> list[Array]:
        definition = self.definition
        if definition.layout:
            return [] if self.options["channels_last"] else leaves(named[definition.layout])
        # Moving an axis would change how arrays of different ranks broadcast.
        ranks = {array.ndim for array in leaves(list(named.values()))} - {0}
        if not definition.elementwise or len(ranks) != 1:
            return []
        # A gradient follows its argument, and not the result's gradient.
        own = leaves([named[name] for name in (definition.forward or definition).arrays])
        return [max(own, key=lambda array: array.size)]


def _spec_to_channels_last(spec: Spec) -> Spec:
    return Spec((*spec.shape[:1], *spec.shape[2:], *spec.shape[1:2]), spec.dtype)


def stand_in(
    shape: Sequence[int], dtype: npt.DTypeLike, strides: Sequence[int] | None = None
) -> Array:
    """Return an array of the given form, whose memory is never touched, and so never mapped.

    `strides` count elements, and are 0 by default.
    """
    steps = strides or [0] * len(shape)
    last = sum(max(size - 1, 0) * step for size, step in zip(shape, steps, strict=True))
    memory = np.empty(last + 1, dtype)
    return np.ndarray(shape, dtype, memory, strides=[step * memory.itemsize for step in steps])


def abstract_eval(
    definition: Definition, arrays: Sequence[Any], options: Arguments
) -> AbstractCall:
    """Check a call that will not be run, as a tracer does. The arrays may be stand-ins."""
    return AbstractCall.of(Intake(definition.without_updates, arrays, None), options)
