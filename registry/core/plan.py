"""A call's way to its kernel: check the values, convert, allocate, run.

Whatever follows from shapes, dtypes and options alone is worked out once, into a Plan, which
later calls of the same form reuse.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from .abstract_eval import AbstractCall
from .arrays import (
    Array,
    DType,
    Spec,
    array_module,
    channels_to_first,
    channels_to_last,
    densify,
    entering,
    is_dense,
    is_readable,
    to_host,
)
from .backend import Backend, Kernel, Repeat, Screen
from .definition import Arguments
from .dispatch import DEFAULTS, choose
from .errors import Decline, DispatchError
from .intake import Intake
from .modes import Modes
from .streams import hand_back
from .targets import as_out, is_same_view, may_overlap, refuse_shared_targets
from .tree import leaves, map_leaves
from .value_checks import check_values, may_run_ahead, screen_maker
from .verification import verified

Wrapper: TypeAlias = Callable[[str, Kernel], Kernel]
"""Given a back end's name and its kernel, returns what is to run in the kernel's place."""


class Plan:
    """How to run one op on arguments of given shapes, dtypes, strides and options.

    Attributes:
        call: The checked call.
        place: "cpu" or "cuda:N". That card must be the current one while the plan runs.
        offers: The kernels to try in turn, by their back ends' names.
        options: What the kernels get, but for new values of the varying ones.
        bare: Whether it is for the CPU and, unless given `out`, `run` only calls the kernel.
        shortcut: What `repeat` has found to do its work more quickly, if anything.
        reusable: Whether it can serve later calls: not if its caller can still change an option.
        reshapable: Whether `reshaped` may be used, which saves choosing the kernel and the
            conversions again when only shapes change, as the number of boxes does.
    """

    def __init__(
        self,
        intake: Intake,
        options: Arguments,
        pinned: Backend | None,
        modes: Modes,
        wrapper: Wrapper | None = None,
    ) -> None:
        call = AbstractCall.of(intake, options)
        definition = self._definition = call.definition
        self.place = intake.place
        self._card = int(self.place.partition(":")[2] or -1)
        # Numbers on their own go to whichever card is current.
        self._keepable = call.device == "cpu" or len(intake.numbers) < len(intake.operands)
        # A list of arrays that stands for one array has to be stacked by every call.
        self._keepable &= not intake.stacked
        self._adopt(call, options)

        self.offers, self._passed_over = choose(call, pinned, modes.preferred)
        # A shortcut or a replay is traced from shapes alone, so it would misread a strided array.
        self._traceable = intake.contiguous or not any(o.strided for o in self.offers.values())
        self._traceable &= not modes.verifying
        self._kernels = []
        for name, offer in self.offers.items():
            kernel = wrapper(name, offer.kernel) if wrapper else offer.kernel
            if modes.verifying:
                kernel = verified(definition, name, kernel, call.kernel_outputs, offer.api)
            self._kernels.append((name, kernel))

        self._module = array_module(call.device)
        self._empty = self._module.empty
        self._verifying = modes.verifying
        self._skips_values = modes.unchecked and call.device == "cuda"
        self._checks_values = bool(definition.check_values) and not self._skips_values
        self._make_screen = screen_maker(call) if self._checks_values else None

        specs = list(call.specs.values())
        self._numbers = [(position, specs[position].dtype) for position in intake.numbers]
        self._hazards = self._pairs_with_a_target(intake) if definition.mutates else []
        # Most calls need no conversion, and skip the look at each argument.
        self._ready = self._are_ready(intake)
        self._direct = self._ready and not call.transposed
        chores = self._checks_values or self._numbers or self._hazards or definition.varying
        self.bare = self._direct and not (chores or definition.lists) and call.device == "cpu"

        # Shapes can decide a channels-last view, a role, and whether a plugin is passed over.
        by_default = list(self.offers) == [DEFAULTS[call.device]] and not self._passed_over
        plain = by_default and self._sized and not (modes.verifying or wrapper)
        self._may_run_ahead = bool(self._make_screen and plain and may_run_ahead(definition))
        by_shape = modes.verifying or definition.floating_indices or not intake.contiguous
        self.reshapable = self._direct and by_default and not (by_shape or definition.lists)

    def _adopt(self, call: AbstractCall, options: Arguments) -> None:
        """Take on all that follows from the shapes."""
        self.call, self.options = call, call.kernel_options
        self.shortcut: Repeat | None = None
        self._repeated = False
        self._replayed: list[tuple[str, Kernel]] = []
        self._screen: Screen | None = None
        constant = _are_constant(options.values()) or _are_constant(call.options.values())
        self.reusable = self._keepable and constant
        outputs = call.kernel_outputs
        self._single = outputs if isinstance(outputs, Spec) and None not in outputs.shape else None
        self._sized = bool(self._single) or all(None not in spec.shape for spec in leaves(outputs))

    def reshaped(self, arrays: Sequence[Any], options: Arguments) -> "Plan":
        """Return the plan for a call whose form differs from this one's in its shapes alone."""
        plan = object.__new__(Plan)  # copy.copy would take five times as long.
        vars(plan).update(vars(self))
        plan._adopt(self.call.reshaped(arrays, options), options)
        return plan

    def run(self, arrays: Sequence[Any], out: Any = None, varied: Arguments | None = None) -> Any:
        """Run the call on `arrays`, which have the form that the plan was made for.

        `varied` holds new values for the op's varying options.
        """
        options = self.options | varied if varied else self.options
        if self._definition.lists:  # A kernel may change its list, but not the caller's.
            arrays = [list(array) if type(array) is list else array for array in arrays]
        if self._numbers:
            arrays = list(arrays)
            for position, dtype in self._numbers:
                arrays[position] = self._module.asarray(arrays[position], dtype)
        if self._checks_values and not self._make_screen:
            check_values(self.call, arrays, varied)
        if not self._ready or out is not None or (self._hazards and self._may_overlap(arrays)):
            return self._run_converted(arrays, out, options)
        if self._direct:
            return self._run_screened(arrays, arrays, None, options)
        moved = self.call.map_moved_arrays(channels_to_last, arrays)
        result = self._run_screened(arrays, moved, None, options)
        return self.call.map_moved_outputs(channels_to_first, result)

    def run_again_on_gpu(self, arrays: Sequence[Any], out: Any, varied: Arguments | None) -> Any:
        """Run a later call, whichever card is current. The first has the kernels replayed."""
        if self._module.cuda.runtime.getDevice() != self._card:
            with entering(self.place):
                return self.run_again_on_gpu(arrays, out, varied)
        if not self._repeated:
            self._repeated = True
            replays = [offer.replay for offer in self.offers.values()]
            if self._sized and any(replays) and self._traceable:
                self._replayed = [
                    (name, replay(kernel, self.call) if replay else kernel)
                    for replay, (name, kernel) in zip(replays, self._kernels, strict=True)
                ]
        return self.run(arrays, out, varied)

    def repeat(self, arrays: Sequence[Any]) -> Any:
        """Run a later call of a bare plan, which has no `out`. The first looks for a shortcut."""
        if not self._repeated and self._single and len(self.offers) == 1 and self._traceable:
            self._repeated = True
            (offer,) = self.offers.values()
            self.shortcut = offer.specialise(offer.kernel, self.call) if offer.specialise else None
        return self._run_kernel(arrays, None, self.options)

    def _run_screened(
        self, given: Sequence[Any], arrays: Sequence[Any], out: Any, options: Arguments
    ) -> Any:
        """Run the kernel on `arrays`, unless the screen finds a bad value in those `given`."""
        if not self._make_screen:
            return self._run_kernel(arrays, out, options)
        self._screen = self._screen or self._make_screen(self.call)
        is_well = self._screen(arrays)
        # opdeck's own kernels are safe with any values, so the card need not idle during the wait.
        ahead = self._may_run_ahead and out is None
        result = self._run_kernel(arrays, None, options) if ahead else None
        if not is_well():
            check_values(self.call, given, None)
        return result if ahead else self._run_kernel(arrays, out, options)

    def _run_kernel(self, arrays: Sequence[Any], out: Any, options: Arguments) -> Any:
        """Run the first kernel that does not decline, into `out` or else into new arrays."""
        if out is None and self._single:
            out = self._empty(self._single.shape, self._single.dtype)
        elif out is None and self._sized:
            empty = self._empty
            out = map_leaves(lambda spec: empty(spec.shape, spec.dtype), self.call.kernel_outputs)
        refusals = self._passed_over
        # A replay holds the values that the varying options first had.
        as_traced = self._replayed and (options is self.options or options == self.options)
        for backend, kernel in self._replayed if as_traced else self._kernels:
            try:
                returned = kernel(*arrays, out=out, **options)
            except Decline as reason:
                refusals += f"; {backend} declined: {reason}"
            else:
                return out if self._sized else returned
        name, device = self._definition.name, self.call.device
        raise DispatchError(f"{name}: no {device} kernel can run{refusals}")

    def _run_converted(self, arrays: Sequence[Any], out: Any, options: Arguments) -> Any:
        """Run the call by way of whatever copies and transposes it needs."""
        as_given, target = arrays, None if out is None else self._take_out(out)
        if self.call.transposed:
            arrays = self.call.map_moved_arrays(channels_to_last, arrays)
            target = self.call.map_moved_outputs(channels_to_last, target)
        prepared = self._prepare(arrays)
        fillable = target is not None and self._can_fill(target, prepared)
        result = self._run_screened(as_given, prepared, target if fillable else None, options)

        for name, given, used in zip(self._definition.arrays, arrays, prepared, strict=True):
            if name in self._definition.mutates:
                map_leaves(_write_back, given, used)
        if target is not None:
            _write_back(target, result)
            hand_back(out, target)
            return out
        if self.call.transposed:
            return self.call.map_moved_outputs(channels_to_first, result)
        return result

    def _pairs_with_a_target(self, intake: Intake) -> list[tuple[int, int]]:
        """List by position the pairs of arguments of which one, at least, is updated."""
        definition, arrays = self._definition, intake.arrays
        given = [i for i, a in enumerate(arrays) if a is not None and i not in intake.numbers]
        targets = {i for i, name in enumerate(definition.arrays) if name in definition.mutates}
        return [pair for pair in combinations(given, 2) if targets.intersection(pair)]

    def _may_overlap(self, arrays: Sequence[Any]) -> bool:
        """Tell whether an argument that is updated lies in the memory span of another."""
        meet = np.may_share_memory if self.place == "cpu" else may_overlap
        return any(meet(arrays[first], arrays[second]) for first, second in self._hazards)

    def _are_ready(self, intake: Intake) -> bool:
        """Tell whether the kernels can take all the arrays as they are."""
        if self._definition.lists and self._definition.mutates:
            return False  # `_may_overlap` does not look into lists.
        for position, (name, spec) in enumerate(self.call.specs.items()):
            argument = intake.arrays[position]
            if self.call.transposed and name not in self._definition.unmoved:
                argument = map_leaves(channels_to_last, argument)
            if isinstance(spec, list):
                pairs = zip(argument, spec, strict=True)
                if not all(self._is_ready(name, array, item.dtype) for array, item in pairs):
                    return False
            elif spec and not (
                position in intake.numbers or self._is_ready(name, argument, spec.dtype)
            ):
                return False
        return True

    def _is_ready(self, name: str, array: Array, dtype: DType) -> bool:
        return is_dense(array, dtype) or self._is_read_by_strides(name, array, dtype)

    def _is_read_by_strides(self, name: str, array: Array, dtype: DType) -> bool:
        return is_readable(array, dtype) and all(
            name in offer.strided and offer.strided[name](array) for offer in self.offers.values()
        )

    def _prepare(self, arrays: Sequence[Any]) -> list[Any]:
        """Return the arrays as a kernel needs them, copying only those that are not so already."""
        definition, specs = self._definition, self.call.specs
        named = dict(zip(definition.arrays, arrays, strict=True))
        targets = [(name, a) for name in definition.mutates for a in leaves(named[name])]
        refuse_shared_targets(targets)

        def convert(name: str, array: Array, spec: Spec) -> Array:
            role = definition.roles[name]
            if role == "shape":
                return array
            if role == "index" and not (self._skips_values or self._checks_values):
                _refuse_past_int64(name, array)
            if not self._is_ready(name, array, spec.dtype):
                return densify(array, spec.dtype)
            if name not in definition.mutates and any(may_overlap(array, t) for _, t in targets):
                return array.copy()
            return array

        return [
            map_leaves(lambda *pair, name=name: convert(name, *pair), argument, specs[name])
            for name, argument in named.items()
        ]

    def _take_out(self, out: Any) -> Array:
        if not self._single:
            raise TypeError("out is only for a call whose result is one array of known size")
        return as_out(out, self.call.outputs, self.place)

    def _can_fill(self, target: Array, inputs: Sequence[Any]) -> bool:
        """Tell whether the kernels can write straight to the caller's `out`."""
        if not is_dense(target, self.call.outputs.dtype):
            return False
        met = [array for array in leaves(inputs) if may_overlap(target, array)]
        return not met or (self._works_in_place() and all(is_same_view(target, a) for a in met))

    def _works_in_place(self) -> bool:
        # The reference's result, which a verified one is compared with, can be a view of an input.
        if self._verifying or self._definition.mutates:
            return False
        return all(offer.in_place for offer in self.offers.values())


_CONSTANTS = (int, float, str, type(None), type, np.number, np.dtype)


def _are_constant(options: Iterable[Any]) -> bool:
    for option in options:
        if isinstance(option, tuple):
            if not _are_constant(option):
                return False
        elif not isinstance(option, _CONSTANTS):
            return False
    return True


def _refuse_past_int64(name: str, indices: Array) -> None:
    unsigned_64 = indices.dtype.kind == "u" and indices.itemsize == 8
    if unsigned_64 and indices.size and (largest := int(to_host(indices).max())) >= 2**63:
        raise IndexError(f"{name} holds {largest}, but no index can be above 2**63 - 1")


def _write_back(target: Array, value: Array) -> None:
    if value is not target:
        target[...] = value
