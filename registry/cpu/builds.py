"""Choosing among the builds of the kernels, and loading them."""

import importlib
import os
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ..core.arrays import DType
from ..core.backend import Backend
from ..core.errors import API_VERSION, DispatchError

BUILDS = ("baseline", "avx2", "avx512")
_NATIVE = f"{__package__}._native"

backend = Backend("cython", device="cpu", api=API_VERSION)
machine: Any = importlib.import_module(f"{_NATIVE}.machine")
_requested = os.environ.get("OPDECK_CPU") or None
_families: list["Family"] = []


def runnable_builds() -> list[str]:
    """List the builds that are installed and that this processor can run, the fastest last."""
    return [
        name for name in machine.supported_builds() if find_spec(f"{_NATIVE}.roi_{name}_float32")
    ]


def current_build() -> str:
    """Name the build in use.

    A bad OPDECK_CPU fails here and not at import, so that `opdeck doctor` can still explain it.
    """
    runnable = runnable_builds()
    if _requested is None:
        return runnable[-1]
    if _requested not in runnable:
        fault = "cannot run on this processor" if _requested in BUILDS else "is no build"
        raise DispatchError(
            f"OPDECK_CPU is {_requested!r}, which {fault}: unset it, or set it to one of "
            f"{', '.join(runnable)}"
        )
    return _requested


def select_build(name: str | None) -> None:
    """Act from now on as if OPDECK_CPU were `name`, so that one process can test every build."""
    global _requested
    _requested = name
    for family in _families:
        family.clear()


class Family(dict[DType, ModuleType]):
    """A family's compiled module for each dtype, loaded on first use."""

    def __init__(self, name: str) -> None:
        self._name = name
        _families.append(self)

    def __missing__(self, dtype: DType) -> ModuleType:
        self[dtype] = importlib.import_module(f"{_NATIVE}.{self._name}_{current_build()}_{dtype}")
        return self[dtype]
