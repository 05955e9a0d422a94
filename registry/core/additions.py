"""What later versions of the API add to a released op, and how older kernels are kept from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from .abstract_eval import AbstractCall
from .backend import Kernel
from .definition import Addition, ByName, Definition, Samples, as_names
from .dtypes import float_type, is_float
from .errors import API_VERSION, Decline
from .tree import leaves

F = TypeVar("F", bound=Callable[..., Any])


def added(
    *,
    api: int,
    arguments: str | Iterable[str] = (),
    cases: Mapping[str, Callable[..., Any]] | None = None,
    floats: str | Iterable[str] = (),
    nullable: str | Iterable[str] = (),
    samples: Samples | None = None,
) -> Callable[[F], F]:
    """Record what one version of the API added to a built-in op. It goes beneath `@op`.

        @op(...)
        @added(api=3, arguments="algorithm", cases={"5-D x": lambda x: x.ndim == 5})
        def conv(...): ...

    A kernel written for an earlier version is passed over for any call that uses an addition. The
    backward op inherits them.

    Args:
        api: The `API_VERSION` that brings them.
        arguments: New options, and new optional arrays. Their defaults must keep the op as it was.
            Older kernels are not given them.
        cases: New values, ranks and the like of older arguments: for each, the words for
            `explain`, and a predicate. That is given whichever it names of the arrays' Specs, the
            normalised options, and `given`, a dict of the options as the caller wrote them. Like
            `check`, it must not depend on a varying option.
        floats: The arrays of role "index" that may now be floating-point, and then have the role
            "float".
        nullable: The required arrays that may now be given as None.
        samples: More samples, which the kit keeps from older kernels.
    """
    if not 1 < api <= API_VERSION:
        raise ValueError(f"an addition's api is {api}, but must be from 2 to {API_VERSION}")
    predicates = {words: ByName(predicate) for words, predicate in (cases or {}).items()}
    addition = Addition(
        api, as_names(arguments), predicates, as_names(floats), as_names(nullable), samples
    )

    def record(function: F) -> F:
        vars(function)["_additions"] = (*additions_of(function), addition)
        return function

    return record


def additions_of(function: Callable[..., Any]) -> tuple[Addition, ...]:
    """Return what `added` has recorded on a reference, the oldest first."""
    return tuple(sorted(getattr(function, "_additions", ()), key=lambda addition: addition.api))


def too_new(call: AbstractCall, api: int) -> str | None:
    """Say why a kernel that was written for `api` must not get a call, or return None if it may."""
    if api == API_VERSION:
        return None
    return next((_reason(api, *novelty) for novelty in _novelties(call, api)), None)


def _reason(api: int, feature: str, since: int) -> str:
    return f"it was written for plugin API {api}, and {feature} came with API {since}"


def _novelties(call: AbstractCall, api: int) -> Iterator[tuple[str, int]]:
    """Yield each thing in a call that `api` lacked, with the version that brought it."""
    for dtype in (*call.dtypes, *(spec.dtype for spec in leaves(call.outputs))):
        if (row := float_type(dtype)) and row.api > api:
            yield row.name, row.api
    named = call.specs | call.options | {"given": call.given}
    for addition in call.definition.additions_after(api):
        used = [name for name in addition.arguments if not _has_default(call, name)]
        used += [
            f"floating-point {name}"
            for name in addition.floats
            if any(is_float(spec.dtype) for spec in leaves(call.specs[name]))
        ]
        used += [f"None for {name}" for name in addition.nullable if call.specs[name] is None]
        used += [words for words, applies in addition.cases.items() if applies(named)]
        yield from ((feature, addition.api) for feature in used)


def _has_default(call: AbstractCall, name: str) -> bool:
    """Tell whether an argument is its default, in any spelling. A varying one is told later."""
    definition = call.definition
    if name in definition.arrays:
        return call.specs[name] is None
    default = definition.options[name]
    if name in definition.varying or call.given[name] is default:
        return True
    try:
        plain = definition.normalise(call.specs, call.given | {name: default})
    except (IndexError, TypeError, ValueError):  # The call is sound only thanks to the option.
        return False
    return bool(plain[name] == call.options[name])


def with_arguments_of(api: int, definition: Definition, kernel: Kernel) -> Kernel:
    """Adapt a kernel that was written for `api`, so that it gets only that version's arguments."""
    later = {name: a.api for a in definition.additions_after(api) for name in a.arguments}
    if not later:
        return kernel
    positions = [i for i, name in enumerate(definition.arrays) if name not in later]
    defaults = definition.read_varying({n: v for n, v in definition.options.items() if n in later})

    def adapted(*arrays: Any, **options: Any) -> Any:
        # One plan serves every value of a varying option, so only the call can tell.
        for name, default in defaults.items():
            if options[name] != default:
                raise Decline(_reason(api, name, later[name]))
        known = {name: value for name, value in options.items() if name not in later}
        return kernel(*(arrays[i] for i in positions), **known)

    return adapted
