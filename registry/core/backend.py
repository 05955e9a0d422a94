"""Back ends: named sets of kernels for one device."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .abstract_eval import AbstractCall
from .arrays import DEVICES, Array
from .catalogue import Catalogue, is_built_in
from .definition import STRICT_API, Definition
from .errors import API_VERSION, declared_api
from .names import BUILT_IN, PLUGIN, catalogue, qualify
from .signatures import misfit

Kernel: TypeAlias = Callable[..., Any]
Strided: TypeAlias = Mapping[str, Callable[[Array], bool]]
Repeat: TypeAlias = Callable[[Sequence[Any]], Array]
"""Takes a call's arrays, and returns its result."""
Replay: TypeAlias = Callable[[Kernel, AbstractCall], Kernel]
"""Given a kernel and a call that has been made again, returns the kernel for later ones."""
Screen: TypeAlias = Callable[[Sequence[Any]], Callable[[], bool]]
"""Starts checking the values of a kernel's arrays. Its result waits, and says if all is well."""

K = TypeVar("K", bound=Kernel)


class Offer(NamedTuple):
    """A kernel, and the terms on which it runs. `BuiltInBackend` describes the last four.

    Attributes:
        kernel: The function.
        api: The version of the plugin API that it was written for.
    """

    kernel: Kernel
    api: int
    strided: Strided = {}  # noqa: RUF012 (never changed)
    in_place: bool = False
    specialise: Callable[[Kernel, AbstractCall], Repeat | None] | None = None
    replay: Replay | None = None


class Backend:
    """A named set of kernels for one device. Creating it registers it.

    Args:
        name: What `backend=` and `registry.prefer` call it.
        device: "cpu" for kernels on NumPy arrays, "cuda" for kernels on CuPy arrays.
        api: The version of the plugin API that it was written for, as a number. Its kernels get
            only the calls and options that this version had.
    """

    _load: Callable[[Definition], None] | None = None

    def __init__(self, name: str, *, device: str, api: int) -> None:
        module = sys._getframe(1).f_globals.get("__name__", "__main__")
        self._built_in = is_built_in(module)
        self._api = API_VERSION if self._built_in else declared_api(f"the back end {name!r}", api)
        if not isinstance(name, str) or not name:
            raise TypeError(f"a back end's name must be a string, not {name!r}")
        if device not in DEVICES:
            raise ValueError(f"the back end {name!r} has device {device!r}, not 'cpu' or 'cuda'")
        self.name = name
        self.device = device
        self._kernels: dict[str, Offer] = {}
        """By their ops' qualified names."""
        backends.declare(name, module, self)

    def kernel(self, op_name: str) -> Callable[[K], K]:
        """Register the decorated function as this back end's kernel for an op.

        It is called as `kernel(*arrays, out=out, **options)`. The arrays are checked, aligned,
        C-contiguous and of their final dtypes, and every option is present and normalised. It
        fills `out`, which nests like the op's result and overlaps no input, or raises `Decline`.
        Where the result's size depends on the data, `out` is None and the kernel returns it.

        A built-in op whose name is not reserved is written "opdeck.<name>". The bare name means
        a plugin's op, which may be declared later.
        """
        return self._registrar(op_name)

    def _registrar(self, op_name: str, **terms: Any) -> Callable[[K], K]:
        if not isinstance(op_name, str):
            raise TypeError(f"write @{self.name}.kernel('op_name'), with the op's name as a string")
        built_in = self._built_in or op_name.startswith(BUILT_IN)
        qualified_name = qualify(op_name.removeprefix(BUILT_IN).removeprefix(PLUGIN), built_in)

        def register(function: K) -> K:
            if self._api >= STRICT_API and not self._built_in:
                for op in catalogue.declared(qualified_name):
                    if fault := misfit(op._definition, function, self._api):
                        raise TypeError(f"{self.name}'s kernel for {op.name} {fault}")
            # A kernel that is loaded when first looked for has never been found to be missing.
            was_awaited = self._load is not None and qualified_name not in self._kernels
            self._kernels[qualified_name] = Offer(function, self._api, **terms)
            if not was_awaited:
                backends.changed()
            return function

        return register

    def _offers(self, definition: Definition) -> list[Offer]:
        """List its kernels for an op, of which the first that is new enough gets a call.

        Only a back end that runs other back ends' kernels has more than one.
        """
        offer = self._kernels.get(definition.qualified_name)
        if offer and not self._built_in and (fault := self._misfit(definition)):
            offer = offer._replace(kernel=functools.partial(_refuse, fault))
        return [offer] if offer else []

    def _misfit(self, definition: Definition) -> str | None:
        """Say why its kernel for an op cannot be called, or return None if it can."""
        kernel = self._kernels[definition.qualified_name].kernel
        fault = misfit(definition, kernel, self._api)
        return fault and f"{self.name}'s kernel for {definition.name} {fault}"

    def __repr__(self) -> str:
        return f"<opdeck back end {self.name!r} for {self.device}>"


def _refuse(fault: str, /, *arrays: Any, **options: Any) -> None:
    raise TypeError(fault)


class BuiltInBackend(Backend):
    """One of opdeck's own back ends: always of the current API, and only for built-in ops.

    Args:
        name: As for `Backend`.
        device: Likewise.
        replay: Makes its kernels quicker for calls that are repeated, with any arrays and `out`.
        load: Registers its kernel for a built-in op, when that is first looked for.

    Attributes:
        screens: For a call of each op named, makes a quick form of the op's `check_values`. That
            function then runs only to say what is wrong.
        checked_first: The ops whose kernels must not start before their screen has passed.
    """

    def __init__(
        self,
        name: str,
        *,
        device: str,
        replay: Replay | None = None,
        load: Callable[[Definition], None] | None = None,
    ) -> None:
        super().__init__(name, device=device, api=API_VERSION)
        self.screens: dict[str, Callable[[AbstractCall], Screen]] = {}
        self.checked_first: set[str] = set()
        self._replay, self._load = replay, load

    def _offers(self, definition: Definition) -> list[Offer]:
        if self._load and definition.built_in and definition.qualified_name not in self._kernels:
            self._load(definition)
        return super()._offers(definition)

    def kernel(
        self,
        op_name: str,
        *,
        strided: Strided | None = None,
        in_place: bool = False,
        specialise: Callable[[Kernel, AbstractCall], Repeat | None] | None = None,
    ) -> Callable[[K], K]:
        """Register a kernel, which may ask for less work than `Backend.kernel` describes.

        The copies are still made where another kernel, such as a preferred plugin's, may get the
        call.

        Args:
            op_name: The built-in op's name.
            strided: The arrays that it reads by their strides, each with a test of whether it can
                read a given one. The test may look at the shape, strides and dtype. Such an array
                is still aligned and of its final dtype.
            in_place: Whether `out` may be one of the inputs, element for element. It never
                overlaps one in any other way.
            specialise: Given the kernel and a call that has been made again, may return a quicker
                function for later ones. It is asked only where the arrays are dense, need no check
                and no conversion, and the result is one array.
        """
        terms = {"in_place": in_place, "specialise": specialise, "replay": self._replay}
        return self._registrar(op_name, strided=strided or {}, **terms)


backends: Catalogue[Backend] = Catalogue("back end", "opdeck.backends")
