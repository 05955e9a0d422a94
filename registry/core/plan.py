"""A call's way to its kernel: check, choose, convert, allocate, run.

Whatever follows from shapes, dtypes and options alone is worked out once, into a Plan, which
later calls of the same form reuse.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import combinations
from typing import Any

import numpy as np

from . import reference
from .arrays import (
    Array,
    Spec,
    array_module,
    channels_to_first,
    channels_to_last,
    densify,
    is_dense,
)
from .backend import Backend, Kernel
from .definition import Arguments, Definition
from .dispatch import line_up, obstacle
from .errors import Decline, DispatchError
from .intake import Intake
from .modes import Modes
from .targets import as_out, may_overlap, refuse_shared_targets
from .tree import leaves, map_leaves


class Plan:
    """How to run one op on arguments of given shapes, dtypes, strides and options.

    Attributes:
        place: "cpu" or "cuda:N".
        outputs: The result's Specs, as the caller sees them.
        kernels: The back ends to try in turn, by name, each with its kernel.
        reusable: Whether it can serve later calls: not if its caller can still change an option.
    """

    def __init__(
        self,
        definition: Definition,
        pinned: Backend | None,
        intake: Intake,
        options: Arguments,
        modes: Modes,
    ) -> None:
        self._definition = definition
        self.place = intake.place
        self.device = intake.place.partition(":")[0]
        self._module = array_module(self.device)
        self._verifying = modes.verifying
        skips_values = modes.unchecked and self.device == "cuda"
        self._check_values = None if skips_values else definition.check_values
        self._checks_narrowing = not (skips_values or definition.check_values)

        self._specs = intake.specs()
        self._given_options = definition.normalise(self._specs, definition.bind_options(options))
        # Numbers on their own go to whichever card is current.
        placed = self.device == "cpu" or len(intake.numbers) < len(leaves(intake.arrays))
        self.reusable = placed and _is_constant(tuple(self._given_options.values()))
        self.outputs = definition.outputs(self._specs | self._given_options)
        self._sized = all(None not in spec.shape for spec in leaves(self.outputs))
        self._takes_out = self._sized and isinstance(self.outputs, Spec)

        self._transposed = self._is_view_of_channels_last(intake.arrays)
        self._options, self._kernel_outputs = self._given_options, self.outputs
        if self._transposed:
            if definition.layout:
                self._options = self._given_options | {"channels_last": True}
            self._kernel_outputs = map_leaves(_spec_to_channels_last, self.outputs)

        specs = list(self._specs.values())
        self._numbers = {position: specs[position].dtype for position in intake.numbers}
        given = [i for i, spec in enumerate(specs) if spec is not None and i not in self._numbers]
        targets = {i for i, name in enumerate(definition.arrays) if name in definition.mutates}
        self._hazards = [pair for pair in combinations(given, 2) if targets.intersection(pair)]
        # Most calls need no conversion, and skip the look at each argument.
        self._direct = not (self._transposed or (targets and definition.lists)) and all(
            is_dense(array, spec.dtype)
            for i in given
            for array, spec in zip(leaves(intake.arrays[i]), leaves(specs[i]), strict=True)
        )
        self.kernels = self._choose(pinned, modes.preferred)

    def run(self, arrays: Sequence[Any], out: Any = None, varied: Arguments | None = None) -> Any:
        """Run the call on `arrays`, which have the form that the plan was made for.

        `varied` holds new values for the op's varying options.
        """
        options = self._options | varied if varied else self._options
        if self._numbers:
            arrays = list(arrays)
            for position, dtype in self._numbers.items():
                arrays[position] = self._module.asarray(arrays[position], dtype)
        if self._check_values:
            named = dict(zip(self._definition.arrays, arrays, strict=True))
            self._check_values(named | self._given_options | (varied or {}))
        if self._direct and out is None and not (self._hazards and self._may_overlap(arrays)):
            return self._run_kernel(arrays, self._allocate(), options)

        target = None if out is None else self._take_out(out)
        if self._transposed:
            arrays, target = map_leaves(channels_to_last, (list(arrays), target))
        prepared = self._prepare(arrays)
        in_place = target is not None and self._can_fill(target, prepared)
        result = self._run_kernel(prepared, target if in_place else self._allocate(), options)

        for name, given, used in zip(self._definition.arrays, arrays, prepared, strict=True):
            if name in self._definition.mutates:
                map_leaves(_write_back, given, used)
        if target is not None:
            _write_back(target, result)
            return out
        return map_leaves(channels_to_first, result) if self._transposed else result

    def _may_overlap(self, arrays: Sequence[Any]) -> bool:
        """Tell whether an argument that is updated lies in the memory span of another."""
        meet = self._module.may_share_memory
        return any(meet(arrays[first], arrays[second]) for first, second in self._hazards)

    def _is_view_of_channels_last(self, arrays: Sequence[Any]) -> bool:
        deciding = self._arrays_that_decide_layout(dict(zip(self._specs, arrays, strict=True)))
        return any(not a.flags.c_contiguous for a in deciding) and all(
            channels_to_last(a).flags.c_contiguous for a in deciding
        )

    def _arrays_that_decide_layout(self, named: Arguments) -> list[Array]:
        definition = self._definition
        if definition.layout:
            return [] if self._given_options["channels_last"] else leaves(named[definition.layout])
        # Moving an axis would change how arrays of different ranks broadcast.
        ranks = {array.ndim for array in leaves(list(named.values()))} - {0}
        if not definition.elementwise or len(ranks) != 1:
            return []
        # A gradient follows its argument, and not the result's gradient.
        own = leaves([named[name] for name in (definition.forward or definition).arrays])
        return [max(own, key=lambda array: array.size)]

    def _choose(
        self, pinned: Backend | None, preferred: tuple[str, ...]
    ) -> list[tuple[str, Kernel]]:
        definition = self._definition
        if pinned and (reason := obstacle(pinned, definition, self.device)):
            raise DispatchError(f"{definition.name} is pinned to {pinned.name}, but {reason}")
        return [
            (
                backend.name,
                backend._kernel_for(definition)
                or reference.as_kernel(definition, self._kernel_outputs),
            )
            for backend in ([pinned] if pinned else line_up(definition, self.device, preferred))
        ]

    def _take_out(self, out: Any) -> Array:
        if not self._takes_out:
            raise TypeError("out is only for a call whose result is one array of known size")
        return as_out(out, self.outputs, self.place)

    def _can_fill(self, target: Array, inputs: Sequence[Any]) -> bool:
        overlaps = any(may_overlap(target, array) for array in leaves(inputs))
        return is_dense(target, self.outputs.dtype) and not overlaps

    def _prepare(self, arrays: Sequence[Any]) -> list[Any]:
        """Return the arrays as a kernel needs them, copying only those that are not so already."""
        definition = self._definition
        named = dict(zip(definition.arrays, arrays, strict=True))
        targets = [(name, a) for name in definition.mutates for a in leaves(named[name])]
        refuse_shared_targets(targets)

        def convert(name: str, array: Array, spec: Spec) -> Array:
            role = definition.roles[name]
            if role == "shape":
                return array
            if role == "index" and self._checks_narrowing:
                _refuse_past_int64(name, array)
            dense = densify(array, spec.dtype)
            exposed = name not in definition.mutates and dense is array
            if exposed and any(may_overlap(array, target) for _, target in targets):
                return array.copy()
            return dense

        return [
            map_leaves(lambda *pair, name=name: convert(name, *pair), argument, self._specs[name])
            for name, argument in named.items()
        ]

    def _allocate(self) -> Any:
        outputs, empty = self._kernel_outputs, self._module.empty
        if self._takes_out:
            return empty(outputs.shape, outputs.dtype)
        return map_leaves(lambda s: empty(s.shape, s.dtype), outputs) if self._sized else None

    def _run_kernel(self, arrays: Sequence[Any], out: Any, options: Arguments) -> Any:
        expectation = None
        if self._verifying:
            expectation = reference.Expectation(self._definition, arrays, options)
        refusals = ""
        for backend, kernel in self.kernels:
            try:
                returned = kernel(*arrays, out=out, **options)
            except Decline as reason:
                refusals += f"; {backend} declined: {reason}"
                continue
            result = out if self._sized else returned
            if expectation:
                expectation.require(backend, result, arrays, self._kernel_outputs)
            return result
        raise DispatchError(f"{self._definition.name}: no {self.device} kernel can run{refusals}")


def entering(place: str) -> AbstractContextManager[Any]:
    """Return a context in which the card of `place`, if it has one, is the current one."""
    device, _, number = place.partition(":")
    return array_module(device).cuda.Device(int(number)) if number else nullcontext()


def _is_constant(option: Any) -> bool:
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, (int, float, str, type, np.number, np.dtype))


def _spec_to_channels_last(spec: Spec) -> Spec:
    return Spec((*spec.shape[:1], *spec.shape[2:], *spec.shape[1:2]), spec.dtype)


def _refuse_past_int64(name: str, indices: Array) -> None:
    unsigned_64 = indices.dtype.kind == "u" and indices.itemsize == 8
    if unsigned_64 and indices.size and (largest := int(indices.max())) > np.iinfo(np.int64).max:
        raise IndexError(f"{name} holds {largest}, but no index can be above 2**63 - 1")


def _write_back(target: Array, value: Array) -> None:
    if value is not target:
        target[...] = value
