"""What an op's declaration holds, and how a call's arguments are matched to it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np

from .arrays import Role
from .catalogue import is_built_in
from .names import qualify

# A string, because importing numpy.random takes longer than importing opdeck.
Generator: TypeAlias = "np.random.Generator"
Arguments: TypeAlias = dict[str, Any]
Samples: TypeAlias = Callable[[Generator], Iterable[Arguments]]
Workload: TypeAlias = Callable[[Generator], Arguments]
Reader: TypeAlias = Callable[[str, Any], Any]
ErrorScale: TypeAlias = Callable[..., Any] | Literal["absolute"]
REQUIRED = inspect.Parameter.empty
STRICT_API = 4
"""From this version on, a plugin's flags and its kernels' parameters are checked."""

F = TypeVar("F", bound=Callable[..., Any])


class ByName:
    """A function that is given, out of a call's arguments, only those that it names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{function!r} is not a callable object")
        self._function = function

    @cached_property
    def names(self) -> list[str] | None:
        """Its parameters, or None if it takes any. Not read sooner, as that slows the import."""
        parameters = inspect.signature(self._function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return None if takes_all else list(parameters)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Call the function."""
        if self.names is None:
            return self._function(**arguments)
        return self._function(**{n: arguments[n] for n in self.names if n in arguments})


class Addition(NamedTuple):
    """What one version of the API added to an op. `additions.added` describes the fields."""

    api: int
    arguments: tuple[str, ...]
    cases: Mapping[str, ByName]
    floats: tuple[str, ...]
    nullable: tuple[str, ...]
    samples: Samples | None


@dataclass(eq=False, kw_only=True)
class Definition:
    """One op, apart from its kernels. `opdeck.op` describes the fields."""

    name: str
    function: Callable[..., Any]
    signature: inspect.Signature
    outputs: ByName
    check: ByName | None = None
    check_values: ByName | None = None
    samples: Samples | None = None
    workload: Workload | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    lists: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    mutates_if: str | None = None
    varying: Mapping[str, Reader] = field(default_factory=dict)
    layout: str | None = None
    elementwise: bool = False
    per_sample: tuple[str, ...] = ()
    per_region: tuple[str, ...] = ()
    window: ByName | None = None
    tolerance: float
    error_scale: ErrorScale | None = None
    api: int
    additions: tuple[Addition, ...] = ()
    gradient: "Gradient | None" = None
    forward: "Definition | None" = None
    """For a backward op, the op whose gradient it is."""

    def __post_init__(self) -> None:
        parameters = self.signature.parameters.values()
        self.reference = ByName(self.function)
        self.arrays = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        self.options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        if len(self.arrays) + len(self.options) != len(parameters):
            raise TypeError(f"{self.name}: an op takes named arrays, then keyword-only options")
        if "out" in self.signature.parameters:
            raise TypeError(f"{self.name}: no parameter may be called out; opdeck adds that one")
        if self.layout and "channels_last" not in self.options:
            raise TypeError(f"{self.name}: layout needs an option called channels_last")
        fixed = self.signature.parameters.keys() - self.varying.keys()
        if self.mutates_if and self.mutates_if not in fixed:
            raise ValueError(
                f"{self.name}: mutates_if names {self.mutates_if!r}, but must name an array, or an "
                "option that is not varying"
            )
        if unknown := sorted(self.varying.keys() - self.options.keys()):
            raise ValueError(f"{self.name}: varying names {unknown[0]!r}, which is no option")
        self.require_arrays("roles", self.roles)
        self.require_arrays("lists", self.lists)
        self.require_arrays("per_sample", self.per_sample)
        self.require_arrays("per_region", self.per_region)
        if self.window and (not self.per_sample or self.per_region or self.lists):
            raise ValueError(f"{self.name}: window needs per_sample, and no per_region or lists")
        self.per_sample = tuple(self.arrays) if self.elementwise else self.per_sample
        self.require_arrays("mutates", self.mutates)
        self.require_arrays("layout", [self.layout] if self.layout else [])
        for name, role in self.roles.items():
            if role not in get_args(Role):
                raise ValueError(
                    f"{self.name}: the role of {name} is {role!r}, but must be one of "
                    f"{', '.join(get_args(Role))}"
                )
        self.roles = {name: self.roles.get(name, "data") for name in self.arrays}
        self.unmoved: tuple[str, ...] = getattr((self.forward or self).function, "_unmoved", ())
        self.built_in = is_built_in(self.function.__module__)
        self.qualified_name = qualify(self.name, self.built_in)
        self.floating_indices = {name for addition in self.additions for name in addition.floats}
        self.nullable = {
            *(n for n, default in self.arrays.items() if default is None or n == self.mutates_if),
            *(name for addition in self.additions for name in addition.nullable),
        }
        self._required = [name for name, default in self.options.items() if default is REQUIRED]
        # The built-in ops check their own.
        strict = self.api >= STRICT_API and not self.built_in
        if strict and (early := [n for n, d in self.arrays.items() if type(d) is bool]):
            raise TypeError(f"{self.name}: {early[0]} would be an array: put * before the options")
        flags = (name for name, default in self.options.items() if type(default) is bool)
        self._flags = [name for name in flags if strict and name not in self.varying]
        self._check_additions()
        self._check_error_scale()

    def _check_error_scale(self) -> None:
        if self.error_scale is None:
            return
        if not callable(self.error_scale) and self.error_scale != "absolute":
            raise TypeError(
                f"{self.name}: error_scale is {self.error_scale!r}, but must be a function or "
                "'absolute'"
            )
        if self.api < 2:
            raise ValueError(f"{self.name}: error_scale needs an op that declares api=2 or later")

    def _check_additions(self) -> None:
        defaults = self.arrays | self.options
        for name in (name for addition in self.additions for name in addition.arguments):
            if defaults.get(name, REQUIRED) is REQUIRED:
                raise ValueError(f"{self.name}: {name} is added, so must be an optional argument")
        self.require_arrays("nullable", self.nullable)
        for name in self.floating_indices:
            if self.roles.get(name) != "index":
                raise ValueError(f"{self.name}: floats names {name!r}, whose role is not index")

    def additions_after(self, api: int) -> list[Addition]:
        """List what the op has gained since a version of the API."""
        return [addition for addition in self.additions if addition.api > api]

    @cached_property
    def without_updates(self) -> "Definition":
        """The same op, but mutating nothing."""
        return replace(self, mutates=())

    @cached_property
    def without_value_checks(self) -> "Definition":
        """The same op, for values that have been checked already."""
        return replace(self, check_values=None) if self.check_values else self

    def for_call(self, arrays: Sequence[Any], options: Arguments) -> "Definition":
        """Return the op as it is for one call: mutating nothing, if `mutates_if` is off."""
        if self.mutates_if is None:
            return self
        if self.mutates_if in self.arrays:
            is_off = arrays[list(self.arrays).index(self.mutates_if)] is None
        else:
            switch = options.get(self.mutates_if, self.options[self.mutates_if])
            is_off = isinstance(switch, (int, np.integer, np.bool_)) and not switch
        return self.without_updates if is_off else self

    def require_arrays(self, setting: str, names: Iterable[str]) -> None:
        """Refuse a setting of the declaration that names something other than an array."""
        for name in names:
            if name not in self.arrays:
                raise ValueError(
                    f"{self.name}: {setting} names {name!r}, but the arrays are "
                    f"{', '.join(self.arrays)}"
                )

    def each_array(self, named: Arguments) -> Iterator[tuple[str, Any]]:
        """Yield each of the array arguments with its name, or each item of one that is a list."""
        for name, value in named.items():
            listed = name in self.lists and isinstance(value, (list, tuple))
            yield from ((name, item) for item in (value if listed else [value]))

    def bind_arrays(self, given: Sequence[Any], keywords: Arguments) -> Sequence[Any]:
        """Return every array argument in order, moving those given by name out of `keywords`."""
        if len(given) > len(self.arrays):
            raise TypeError(
                f"got {len(given)} positional arguments, but takes only {', '.join(self.arrays)} "
                "by position; options are given by keyword"
            )
        bound = list(given)
        for name, default in list(self.arrays.items())[len(given) :]:
            bound.append(keywords.pop(name, default))
            if bound[-1] is REQUIRED:
                raise TypeError(f"the array {name} is missing")
        return bound

    def bind_options(self, given: Arguments) -> Arguments:
        """Return every option, with defaults filled in."""
        for name in given:
            if name in self.arrays:
                raise TypeError(f"{name} is given both by position and by name")
            if name not in self.options:
                known = ", ".join(self.options) or "none"
                raise TypeError(f"there is no option {name}; the options are: {known}")
        for name in self._required:
            if name not in given:
                raise TypeError(f"the option {name} is missing")
        return self.options | given

    def read_varying(self, options: Arguments) -> Arguments:
        """Check and normalise those of `options` that can change from one call to the next."""
        readers = self.varying
        return {name: readers[name](name, options[name]) for name in options if name in readers}

    def normalise(self, specs: Arguments, options: Arguments) -> Arguments:
        """Check shapes and options, and return the options in the form that kernels get."""
        if self._flags:
            options = options | {name: flag(name, options[name]) for name in self._flags}
        changes = self.check(specs | options) if self.check else None
        normalised = options | dict(changes or {})
        return normalised | self.read_varying(options) if self.varying else normalised


class Gradient(NamedTuple):
    """How an op is differentiated. `Op.backward` describes the fields."""

    backward: Definition
    wrt: tuple[str, ...]
    incoming: tuple[str, ...]
    """The backward op's parameters that take the gradients of the outputs."""
    forward: Callable[..., tuple[Any, Arguments]] | None
    surrogate: bool


def same_in_both_layouts(*arrays: str) -> Callable[[F], F]:
    """Name the arrays of a built-in op that `channels_last` leaves alone, with their gradients.

    It goes beneath `@op`.
    """

    def record(function: F) -> F:
        vars(function)["_unmoved"] = arrays
        return function

    return record


def flag(name: str, value: Any) -> bool:
    """Return an option as a bool. 0 and 1 will do."""
    if type(value) is bool:
        return value
    if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Read one name, or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)
