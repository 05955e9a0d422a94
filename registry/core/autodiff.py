"""Backward ops, which inherit their forward op's declaration, and the pullbacks that call them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .additions import additions_of
from .arrays import (
    PYTHON_VALUES,
    Array,
    Role,
    Spec,
    array_module,
    as_array,
    as_view,
    check_dtype,
    entering,
    is_number,
    place_of,
)
from .catalogue import is_built_in
from .definition import Arguments, ByName, Definition, ErrorScale, Gradient, as_names
from .dtypes import is_float
from .errors import PluginError, raise_named
from .lazy import library_of
from .memo import memo
from .names import BACKWARD
from .snapshot import snapshot
from .streams import one_on_gpu
from .tree import leaves, map_leaves


def define(
    primal: Definition,
    function: Callable[..., Any],
    *,
    wrt: str | Iterable[str],
    forward: Callable[..., tuple[Any, Arguments]] | None,
    roles: Mapping[str, Role],
    lists: str | Iterable[str],
    check: ByName | None,
    check_values: ByName | None,
    tolerance: float | None,
    error_scale: ErrorScale | None,
    surrogate: bool,
) -> Gradient:
    """Build the backward op of `primal` around its reference `function`."""
    name = primal.name + BACKWARD
    if primal.built_in and not is_built_in(function.__module__):
        raise PluginError(f"{function.__module__} cannot declare the built-in op {name}")
    differentiable = as_names(wrt)
    primal.require_arrays("wrt", differentiable)
    for addition in primal.additions:
        for late in set(differentiable).intersection(addition.arguments):
            raise ValueError(
                f"{name}: {late} was added to a released op, so can have no gradient: the "
                "pullback's tuple would grow"
            )
    signature, incoming = _signature(name, primal, function)

    def check_all(**arguments: Any) -> Arguments:
        specs = {key: arguments[key] for key in primal.arrays}
        options = primal.normalise(specs, {key: arguments[key] for key in primal.options})
        results = floating_outputs(primal.outputs(specs | options))
        for key, result in zip(incoming, results, strict=True):
            _check_incoming(key, arguments[key], result)
        if check:
            check(arguments | options)
        if "wrt" in arguments:
            options["wrt"] = _wanted(arguments["wrt"], differentiable)
        return options

    def check_all_values(**arguments: Any) -> None:
        if primal.check_values:
            primal.check_values({key: arguments[key] for key in primal.signature.parameters})
        if check_values:
            check_values(arguments)

    def outputs(**arguments: Any) -> Any:
        wanted = arguments.get("wrt", differentiable)
        specs = tuple(
            arguments[key] if key in wanted and not _is_mask(primal, arguments[key]) else None
            for key in differentiable
        )
        return specs if len(specs) > 1 else specs[0]

    backward = Definition(
        name=name,
        function=function,
        signature=signature,
        outputs=ByName(outputs),
        check=ByName(check_all),
        check_values=ByName(check_all_values) if primal.check_values or check_values else None,
        roles={**primal.roles, **roles},
        lists=primal.lists + as_names(lists),
        varying=primal.varying,
        layout=primal.layout,
        elementwise=primal.elementwise,
        tolerance=primal.tolerance if tolerance is None else tolerance,
        error_scale=error_scale,
        api=primal.api,
        additions=primal.additions + additions_of(function),
        forward=primal,
    )
    return Gradient(backward, differentiable, incoming, forward, surrogate)


def _is_mask(primal: Definition, argument: Any) -> bool:
    """Tell a boolean argument, which has no gradient. A plugin's kernel is still asked for one."""
    return primal.built_in and isinstance(argument, Spec) and argument.dtype.kind == "b"


def _signature(
    name: str, primal: Definition, function: Callable[..., Any]
) -> tuple[inspect.Signature, tuple[str, ...]]:
    """Return the backward op's signature, and its parameters for the outputs' gradients.

    The options are always the forward op's own, so that their defaults cannot drift apart.
    """
    own = inspect.signature(function)
    arrays = [p for p in own.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    names = [p.name for p in arrays]
    first = next((i for i, key in enumerate(names) if key in primal.arrays), 0)
    if first == 0 or names[first : first + len(primal.arrays)] != list(primal.arrays):
        raise TypeError(
            f"{name} must take the outputs' gradients, and then {', '.join(primal.arrays)}"
        )
    for parameter in own.parameters.values():
        known = parameter.name in primal.options or parameter.name == "wrt"
        if parameter.kind is parameter.KEYWORD_ONLY and not known:
            raise TypeError(f"{name} has an option {parameter.name}, but {primal.name} has not")
    arrays[first : first + len(primal.arrays)] = [
        p.replace(default=None) if primal.arrays[p.name] is None else p
        for p in arrays[first : first + len(primal.arrays)]
    ]
    options = [primal.signature.parameters[key] for key in primal.options]
    if "wrt" in own.parameters:
        options.append(own.parameters["wrt"].replace(default=None))
    return own.replace(parameters=arrays + options), tuple(names[:first])


def floating_outputs(result: Any) -> list[Any]:
    """Return the parts of a result, or of its Specs, that have a gradient."""
    parts = result if isinstance(result, tuple) else (result,)
    return [p for p in parts if p is not None and all(is_float(a.dtype) for a in leaves(p))]


def _check_incoming(name: str, given: Spec | list[Spec] | None, result: Spec | list[Spec]) -> None:
    if given is None:
        return
    shapes, wanted = (map_leaves(lambda spec: spec.shape, nest) for nest in (given, result))
    if shapes != wanted and not any(None in spec.shape for spec in leaves(result)):
        raise ValueError(f"{name} has shape {shapes}, but the result has shape {wanted}")


def _wanted(wrt: str | Iterable[str] | None, differentiable: tuple[str, ...]) -> tuple[str, ...]:
    wanted = differentiable if wrt is None else as_names(wrt)
    for name in wanted:
        if name not in differentiable:
            raise ValueError(
                f"wrt names {name!r}, but there are gradients only for {', '.join(differentiable)}"
            )
    return wanted


def run_forward(
    definition: Definition, op: Callable[..., Any], arguments: Arguments
) -> tuple[Any, Arguments]:
    """Return an op's result, and the arguments of its backward op but for the gradients."""
    gradient = definition.gradient
    if gradient and gradient.forward:
        result, saved = gradient.forward(op, **arguments)
        return result, arguments | saved
    return op(**arguments), arguments


def vjp(
    definition: Definition,
    op_for: Callable[[Definition], Callable[..., Any]],
    arrays: Sequence[Any],
    wrt: str | Iterable[str] | None,
    options: Arguments,
) -> tuple[Any, Callable[..., tuple[Array, ...]]]:
    """Do the work of `Op.vjp`. `op_for` gives the callable for the op, and for its backward op."""
    gradient = definition.gradient
    if gradient is None:
        raise TypeError("it has no gradient")
    wanted = _wanted(wrt, gradient.wrt)
    inputs = dict(zip(definition.arrays, definition.bind_arrays(arrays, options), strict=True))
    if library := library_of(definition, list(inputs.values())):
        raise TypeError(f"vjp cannot take a {library.name} array: call it on each block")
    given = inputs | definition.bind_options(options)
    kept: dict[str, Any] = {}
    token = memo.set(kept if definition.built_in else None)
    try:
        result, arguments = run_forward(definition, op_for(definition), given)
    finally:
        memo.reset(token)
    arguments |= {name: snapshot(arguments[name]) for name in options}
    for name in definition.lists:  # The arrays must stay as they are, but their list need not.
        if type(inputs[name]) is list and arguments[name] is inputs[name]:
            arguments[name] = inputs[name] = inputs[name].copy()
    if "wrt" in gradient.backward.options:
        arguments["wrt"] = wanted
    # Only the form of the result is kept, so that the pullback does not hold its memory.
    forms = [map_leaves(_form_of, part) for part in floating_outputs(result)]
    if not forms:
        raise TypeError("the result is not floating-point, so it has no gradient")
    place = next(map(place_of, leaves(result)), "cpu")
    # The values have been checked, and on a GPU another check would be another wait.
    trusted = definition.built_in and place != "cpu"
    backward = op_for(gradient.backward.without_value_checks if trusted else gradient.backward)

    def pullback(*incoming: Any) -> tuple[Array, ...]:
        with entering(place):
            try:
                named = _take_incoming(gradient.incoming, incoming, forms, place, definition.api)
            except (TypeError, ValueError) as error:
                raise_named(gradient.backward.name, error)
            token = memo.set(kept or None)
            try:
                computed = backward(**named, **arguments)
            finally:
                memo.reset(token)
            parts = computed if len(gradient.wrt) > 1 else (computed,)
            gradients = dict(zip(gradient.wrt, parts, strict=True))
            return tuple(map_leaves(_in_dtype_of, gradients[name], inputs[name]) for name in wanted)

    return result, pullback


def _form_of(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)


def _take_incoming(
    names: tuple[str, ...], given: Sequence[Any], forms: list[Any], place: str, api: int
) -> Arguments:
    """Name the outputs' gradients, in the outputs' dtypes. With several, None stands for zeros."""
    if len(given) != len(forms):
        raise TypeError(f"got {len(given)} gradients, but needs {len(forms)}: {', '.join(names)}")
    module = array_module(place.partition(":")[0])

    def take(name: str, value: Any, form: Any) -> Any:
        if value is None and len(forms) > 1:
            return map_leaves(lambda spec: module.zeros(spec.shape, spec.dtype), form)
        if isinstance(form, list):
            if not isinstance(value, (list, tuple)) or len(value) != len(form):
                raise TypeError(f"{name} must be a list of {len(form)} arrays")
            return [take(name, *pair) for pair in zip(value, form, strict=True)]
        if type(value) is module.ndarray and (value.shape, value.dtype) == (form.shape, form.dtype):
            return value
        if place != "cpu" and is_number(value) and value == 1 and not form.ndim:
            return one_on_gpu(place, form.dtype)
        array = as_array(name, value)
        check_dtype(name, "data", array, api)
        if array.shape != form.shape:
            _check_incoming(name, _form_of(array), form)
        if type(value) in PYTHON_VALUES or isinstance(value, np.generic):
            return module.asarray(array.astype(form.dtype))
        return array.astype(form.dtype, copy=False)

    return {name: take(name, *pair) for name, *pair in zip(names, given, forms, strict=True)}


def _in_dtype_of(gradient: Array, argument: Any) -> Array:
    """Undo the promotion of a floating-point argument."""
    if getattr(argument, "dtype", None) is gradient.dtype or type(argument) in PYTHON_VALUES:
        return gradient
    dtype = as_view("an argument", argument).dtype
    return gradient.astype(dtype.newbyteorder("="), copy=False) if is_float(dtype) else gradient
