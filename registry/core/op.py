"""The callable op, and the decorators that declare one and its gradient."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from . import autodiff, lazy, modes, plan_cache
from .additions import additions_of
from .arrays import Array, Role, entering
from .backend import Backend
from .catalogue import is_built_in
from .definition import (
    Arguments,
    ByName,
    Definition,
    ErrorScale,
    Reader,
    Samples,
    Workload,
    as_names,
)
from .errors import API_VERSION, INPUT_ERRORS, declared_api, raise_named
from .intake import Intake
from .names import OpCatalogue, catalogue
from .plan import Plan, Wrapper
from .plan_cache import Form, form_of, recent
from .streams import hand_back

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")


class Op(Generic[P, R]):
    """An operator, called as `op(*arrays, **options)`. `opdeck.op` makes one.

    Attributes:
        name: Its name in the registry.
        device: The device that it is pinned to, or None.
        backend: The name of the back end that it is pinned to, or None.
    """

    def __init__(
        self, definition: Definition, device: str | None = None, backend: Backend | None = None
    ) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = self.name = definition.name
        self.__signature__ = definition.signature
        self.device = device
        self.backend = backend.name if backend else None
        self._definition = definition
        self._backend = backend
        self._arity = len(definition.arrays)
        self._varies = bool(definition.varying)

    @overload
    def __call__(self, /, *arrays: P.args, **options: P.kwargs) -> R: ...
    @overload
    def __call__(self, /, *arrays: Any, out: Array, **options: Any) -> R: ...
    def __call__(self, /, *arrays: Any, out: Array = None, **options: Any) -> Any:
        """Run the op. A result that is one array of known size can be written to `out`."""
        try:
            bound: Sequence[Any] = arrays
            if len(arrays) != self._arity:
                bound = self._definition.bind_arrays(arrays, options)
            varied = self._definition.read_varying(options) if self._varies else None
            fixed = options | dict.fromkeys(varied) if varied else options
            form = form_of(self, bound, fixed)
            plan = recent.get(form)
            if plan is None:
                form, plan = plan_cache.search(form, fixed)
            if plan is None:
                return self._plan_and_run(form, bound, out, options)
            if plan.bare and out is None:
                return (plan.shortcut or plan.repeat)(bound)
            if plan.place == "cpu":
                return plan.run(bound, out, varied)
            return plan.run_again_on_gpu(bound, out, varied)
        except INPUT_ERRORS as error:
            raise_named(self.name, error)

    def vjp(
        self, /, *arrays: Any, wrt: str | Iterable[str] | None = None, **options: Any
    ) -> tuple[R, Callable[..., tuple[Array, ...]]]:
        """Run the op, and return its result with a function that runs its backward pass.

        That function, the pullback, takes one gradient for each floating-point output and returns
        a tuple with the gradient of each argument in `wrt`: by default every differentiable one,
        in the signature's order, with None for one left out or boolean. It can be called many
        times. It refers to the input arrays, so they must not change in the meantime, but it has
        its own copy of the options.
        """
        try:
            return autodiff.vjp(self._definition, self._pinned_alike, arrays, wrt, options)
        except INPUT_ERRORS as error:
            raise_named(self.name, error)

    def backward(
        self,
        *,
        wrt: str | Iterable[str],
        forward: Callable[..., tuple[Any, Arguments]] | None = None,
        roles: Mapping[str, Role] | None = None,
        lists: str | Iterable[str] = (),
        check: Callable[..., None] | None = None,
        check_values: Callable[..., None] | None = None,
        tolerance: float | None = None,
        error_scale: ErrorScale | None = None,
        surrogate: bool = False,
    ) -> Callable[[Callable[Q, S]], "Op[Q, S]"]:
        """Declare the decorated function as the reference of the op `<name>_backward`.

        It takes a gradient for each floating-point output, then this op's arrays, then any that
        `forward` saves, and whichever of this op's options it names. It returns the gradient of
        each argument in `wrt`: an array for one, a tuple for several. If it has an option `wrt`,
        that holds the names wanted, and the other gradients may be None. This op's checks,
        samples and layout apply to it too.

        Args:
            wrt: The differentiable arguments.
            forward: Stands in for the op in `vjp`, to save work for the backward pass. Called as
                `forward(op, **arguments)`, it returns the result and a dict of saved arrays.
            roles: The roles of the saved arrays, and "shape" for arguments that are not read.
            lists: The gradients and saved arrays that are lists.
            check: Checks the shapes of the saved arrays.
            check_values: Checks their values.
            tolerance: As for `opdeck.op`; by default this op's.
            error_scale: As for `opdeck.op`, of the backward op's arguments. It is not inherited.
            surrogate: Whether the gradient is meant to differ from the true derivative.
        """

        def declare(function: Callable[Q, S]) -> "Op[Q, S]":
            defined = autodiff.define(
                self._definition,
                function,
                wrt=wrt,
                forward=forward,
                roles=roles or {},
                lists=lists,
                check=_by_name(check),
                check_values=_by_name(check_values),
                tolerance=tolerance,
                error_scale=error_scale,
                surrogate=surrogate,
            )
            # Registering can be refused, and must then leave this op's gradient as it was.
            declared = _register(defined.backward, function)
            self._definition.gradient = defined
            return declared

        return declare

    def _pinned_alike(self, definition: Definition) -> "Op[..., Any]":
        """Return the op that `definition` defines, this one or its backward op, with this pin."""
        same = definition is self._definition
        return self if same else pinned_op(definition, self.device, self._backend)

    def _plan_and_run(
        self, form: Form, arrays: Sequence[Any], out: Array, options: Arguments
    ) -> Any:
        """Run a call for which no plan is kept."""
        if not form and (library := lazy.library_of(self._definition, arrays)):
            return library.call(self, arrays, out, options)
        if model := plan_cache.similar(form):
            plan = model.reshaped(arrays, options)
            plan_cache.remember_reshaped(form, plan)
            with entering(plan.place):
                return plan.run(arrays, out)
        plan, intake = self._plan(arrays, options)
        plan_cache.remember(form, plan)
        with entering(plan.place):
            result = plan.run(intake.on_device(), out)
            for value, target in intake.updated:
                hand_back(value, target)
            return result

    def _plan(
        self, arrays: Sequence[Any], options: Arguments, wrapper: Wrapper | None = None
    ) -> tuple[Plan, Intake]:
        intake = Intake(self._definition.for_call(arrays, options), arrays, self.device)
        return Plan(intake, options, self._backend, modes.current.get(), wrapper), intake

    @contextmanager
    def _planned(
        self, arrays: Sequence[Any], options: Arguments, wrapper: Wrapper
    ) -> Iterator[tuple[Plan, list[Any]]]:
        """Yield a new plan with wrapped kernels, and the arrays for it, their card current."""
        plan, intake = self._plan(self._definition.bind_arrays(arrays, options), options, wrapper)
        with entering(plan.place):
            yield plan, intake.on_device()

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # Being a descriptor is what makes help() show the op as a function, with its signature.
        return self

    def __repr__(self) -> str:
        pin = self.backend or self.device
        return f"<opdeck op {self.name}{f' on {pin}' if pin else ''}>"


ops: OpCatalogue[Op[..., Any]] = catalogue


@functools.lru_cache(maxsize=4096)
def pinned_op(definition: Definition, device: str | None, backend: Backend | None) -> Op[..., Any]:
    """Return an op with a pin: the same object each time, since plans are kept by op."""
    return Op(definition, device, backend)


def op(
    *,
    outputs: Callable[..., Any],
    samples: Samples | None = None,
    check: Callable[..., Mapping[str, Any] | None] | None = None,
    check_values: Callable[..., None] | None = None,
    roles: Mapping[str, Role] | None = None,
    lists: str | Iterable[str] = (),
    mutates: str | Iterable[str] = (),
    mutates_if: str | None = None,
    varying: Mapping[str, Reader] | None = None,
    layout: str | None = None,
    elementwise: bool = False,
    per_sample: str | Iterable[str] = (),
    per_region: Iterable[str] = (),
    window: Callable[..., Mapping[str, Any]] | None = None,
    tolerance: float = 16,
    error_scale: ErrorScale | None = None,
    workload: Workload | None = None,
    api: int = 1,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Declare and register an op, with the decorated function as its NumPy reference.

    The function's name, signature and docstring become the op's: positional parameters are
    arrays, and keyword-only ones are options. `outputs`, `check` and `check_values` are given
    whichever of these they name. The first two see a `Spec` in place of each array.

    Args:
        outputs: Returns the result's `Spec`; or a tuple or list of them; or None for no result.
        samples: Given a NumPy `Generator`, yields small dicts of arguments for the conformance
            kit, with float64 data.
        check: Raises on bad shapes or options, and may return a dict of normalised options.
        check_values: Raises on bad values, such as an index out of range.
        roles: How arrays are converted. "data", the default, is promoted to one floating-point
            dtype with the other data. "shape" takes part in that, but is never read or copied.
            "state" takes the data's dtype, but float32 for a 16-bit one. "float" keeps a
            floating-point dtype of its own, "index" becomes int32 or int64, and "any" keeps its
            dtype.
        lists: The arguments that are lists of arrays.
        mutates: The arguments that are updated in place.
        mutates_if: The option or array that turns those updates off, by being False or None. Such
            an array may be None even if it has no default.
        varying: The options that can change at every call, such as a learning rate, each with a
            function of its name and value that checks and returns it. `outputs` and `check` must
            not depend on them.
        layout: For an op with a `channels_last` option that moves axis 1 of every array with three
            or more axes to the end: the argument whose memory order the result follows.
        elementwise: Whether the arrays broadcast and the order of their axes is of no account, so
            that the result can follow the memory order of the largest.
        per_sample: The arrays whose axis 0 is a batch of samples that do not affect each other,
            and is the result's too. They may be Dask arrays, as may all of an elementwise op's.
        per_region: For a result with a row for each region instead: the array with each region's
            sample, and then the others that have a row for each.
        window: For an op whose every result depends on one sliding window of its `per_sample`
            arrays: returns a dict with `kernel_size`, and perhaps `stride`, `padding` and
            `dilation`, as `conv` takes them. Dask arrays may then have spatial chunks.
        tolerance: How many roundings of its error scale an element may be off by; 0 for exact.
            Under API 1, they are roundings of the largest value.
        error_scale: The size of the terms that make each element, where they can cancel. By
            default it is the element's own size. "absolute" runs the reference on the data's
            absolute values. A function is written like the reference, but returns sizes, and
            leaves them in the arrays that the op updates. It may also name `out`, the reference's
            result.
        workload: Given a `Generator`, returns arguments of a realistic size for `opdeck bench`.
        api: The version of the plugin API that the op was written for, as a number. The op
            takes only the dtypes that this version had.
    """

    def declare(function: Callable[P, R]) -> Op[P, R]:
        own = is_built_in(function.__module__)
        version = API_VERSION if own else declared_api(f"the op {function.__name__}", api)
        return _register(
            Definition(
                name=function.__name__,
                function=function,
                signature=inspect.signature(function),
                outputs=ByName(outputs),
                check=_by_name(check),
                check_values=_by_name(check_values),
                samples=samples,
                workload=workload,
                roles=roles or {},
                lists=as_names(lists),
                mutates=as_names(mutates),
                mutates_if=mutates_if,
                varying=varying or {},
                layout=layout,
                elementwise=elementwise,
                per_sample=as_names(per_sample),
                per_region=as_names(per_region),
                window=_by_name(window),
                tolerance=tolerance,
                error_scale=error_scale,
                api=version,
                additions=additions_of(function),
            ),
            function,
        )

    return declare


def _by_name(function: Callable[..., Any] | None) -> ByName | None:
    return ByName(function) if function else None


def _register(definition: Definition, _: Callable[P, R]) -> Op[P, R]:
    declared: Op[P, R] = Op(definition)
    ops.declare(definition.name, definition.function.__module__, declared)
    return declared
