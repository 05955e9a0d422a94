"""Choosing among the builds of the kernels, and loading them."""

import importlib
import os
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..core.backend import BuiltInBackend, backends
from ..core.definition import Definition
from ..core.dtypes import DType
from ..core.errors import DispatchError
from ..lowering import FAMILIES, import_before_forks

BUILDS = ("baseline", "neon", "avx2", "avx512")
ANY_DTYPE = np.dtype(np.float32)
"""Whose library has the kernels that only move bytes, and so serve every dtype."""

_NATIVE = f"{__package__}._native"


def _import_family(definition: Definition) -> None:
    """Importing all the families at the start would take a quarter as long as NumPy's import."""
    _, _, family, *_ = (definition.forward or definition).function.__module__.split(".")
    if family in FAMILIES:
        import_before_forks(f"{__package__}.{family}")


backend = BuiltInBackend("cython", device="cpu", load=_import_family)
runtime: Any = importlib.import_module(f"{_NATIVE}.opdeck_runtime")
_requested = os.environ.get("OPDECK_CPU") or None


def is_installed(module: str) -> bool:
    """Tell whether a library of kernels is there, without loading it."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
    except ValueError:  # Another thread is loading it, and has yet to set its spec.
        return True


def _installed_builds() -> list[str]:
    return [name for name in BUILDS if is_installed(f"{_NATIVE}.kernels_{name}_float32")]


def runnable_builds() -> list[str]:
    """List the builds that are installed and that this processor can run, the fastest last."""
    return [name for name in _installed_builds() if name in runtime.supported_builds()]


def current_build() -> str:
    """Name the build in use.

    Having none fails here and not at import, so that `opdeck doctor` can still explain it.
    """
    runnable = runnable_builds()
    if not runnable:
        raise DispatchError(
            f"this processor can run the builds {', '.join(runtime.supported_builds())}, but "
            f"opdeck was installed with {', '.join(_installed_builds()) or 'none'}: reinstall it "
            "with OPDECK_BUILDS unset"
        )
    if _requested is None:
        return runnable[-1]
    if _requested not in runnable:
        raise DispatchError(
            f"OPDECK_CPU is {_requested!r}, which {_why_not(_requested)}: unset it, or set it to "
            f"one of {', '.join(runnable)}"
        )
    return _requested


def _why_not(name: str) -> str:
    if name not in BUILDS:
        return "is no build"
    supported = name in runtime.supported_builds()
    return "is not installed" if supported else "cannot run on this processor"


def requested_build() -> str | None:
    """Name the build that was asked for, if any. Unlike `current_build`, it takes no time."""
    return _requested


def select_build(name: str | None) -> None:
    """Act from now on as if OPDECK_CPU were `name`, so that one process can test every build."""
    global _requested
    _requested = name
    kernels.clear()
    backends.changed()  # A plan can hold an entry point.


class _Kernels(dict[DType, SimpleNamespace]):
    def __missing__(self, dtype: DType) -> SimpleNamespace:
        library = import_before_forks(f"{_NATIVE}.kernels_{current_build()}_{dtype.name}")
        return self.setdefault(dtype, SimpleNamespace(**runtime.kernels_of(library)))


kernels = _Kernels()
"""`kernels[dtype].name` is an entry point in pyx/. A dtype's library is loaded on first use."""
