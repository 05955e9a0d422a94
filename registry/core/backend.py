"""Back ends: named sets of kernels for one device."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from .arrays import DEVICES
from .catalogue import backends, forget_plans
from .definition import Definition
from .errors import require_api

Kernel: TypeAlias = Callable[..., Any]
K = TypeVar("K", bound=Kernel)


class Backend:
    """A named set of kernels for one device. Creating it registers it.

    Args:
        name: What `backend=` and `registry.prefer` call it.
        device: "cpu" for kernels on NumPy arrays, "cuda" for kernels on CuPy arrays.
        api: The version of the plugin API that it was written for.
    """

    def __init__(self, name: str, *, device: str, api: int) -> None:
        require_api(f"the back end {name!r}", api)
        if not isinstance(name, str) or not name:
            raise TypeError(f"a back end's name must be a string, not {name!r}")
        if device not in DEVICES:
            raise ValueError(f"the back end {name!r} has device {device!r}, not 'cpu' or 'cuda'")
        self.name = name
        self.device = device
        self._api = api
        self._kernels: dict[str, Kernel] = {}
        backends.declare(name, sys._getframe(1).f_globals.get("__name__", "__main__"), self)

    def kernel(self, op_name: str) -> Callable[[K], K]:
        """Register the decorated function as this back end's kernel for an op.

        It is called as `kernel(*arrays, out=out, **options)`. The arrays are checked, aligned,
        C-contiguous and of their final dtypes, and every option is present and normalised. It
        fills `out`, which nests like the op's result and overlaps no input, or raises `Decline`.
        Where the result's size depends on the data, `out` is None and the kernel returns it.
        """
        if not isinstance(op_name, str):
            raise TypeError(f"write @{self.name}.kernel('op_name'), with the op's name as a string")

        def register(function: K) -> K:
            self._kernels[op_name] = function
            forget_plans()
            return function

        return register

    def _kernel_for(self, definition: Definition) -> Kernel | None:
        return self._kernels.get(definition.name)

    def __repr__(self) -> str:
        return f"<opdeck back end {self.name!r} for {self.device}>"
