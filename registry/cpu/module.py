"""`CpuModule`: a plugin's compiled kernels, in the build that suits this processor."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ..core.arrays import DType
from ..core.backend import backends
from ..core.dtypes import FLOAT_TYPES
from ..core.errors import Decline, PluginError
from ..lowering import import_before_forks
from .builds import BUILDS, current_build, is_installed, requested_build, runtime
from .threads import threads_for


class CpuModule:
    """The libraries that `opdeck.setup_helpers` has built from a plugin's Cython files.

    A dtype's library is loaded when first needed. It is that of the build which opdeck itself uses
    or, if the plugin lacks that, of the fastest slower one.

    Args:
        name: The name that `kernel_extensions` was given.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"CpuModule: name is {name!r}, but must be a module's name")
        self._name = name
        self._libraries: dict[npt.DTypeLike, dict[str, Any]] = {}
        backends.on_change(self._libraries.clear)  # The build may be another.

    def run(self, entry_point: str, *arguments: Any, dtype: npt.DTypeLike, work: int) -> None:
        """Call an entry point with `arguments`, and then a number of threads.

        Args:
            entry_point: The name of a `cdef public` function, whose last parameter is an `int`.
            *arguments: Its parameters between the `Call*` and that.
            dtype: That of its `Array`s, which chooses the library.
            work: About how many elements it reads, so that a small call stays on one thread.

        Raises:
            Decline: If the plugin has no library for the dtype.
            PluginError: If it has none for this processor, or was built for a later opdeck.
        """
        library = self._libraries.get(dtype)
        if library is None:
            library = self._libraries[dtype] = self._load(np.dtype(dtype))
        kernel = library.get(entry_point)
        if not library:
            raise Decline(f"{self._name} was not built for {np.dtype(dtype).name}")
        if kernel is None:
            raise PluginError(
                f"{self._name} has no entry point {entry_point!r}, but only {', '.join(library)}"
            )
        try:
            kernel(*arguments, threads_for(work))
        except TypeError as error:
            raise TypeError(
                f"{error}. {entry_point} of {self._name} was given {len(arguments)} arguments and "
                f"dtype={np.dtype(dtype)}, and `run` adds the threads"
            ) from None

    def _load(self, dtype: DType) -> dict[str, Any]:
        name = f"{self._name}_{self._build()}_{dtype.name}"
        if dtype.name not in FLOAT_TYPES or not is_installed(name):
            return {}
        library = import_before_forks(name)
        if library.abi_version > runtime.ABI_VERSION:
            raise PluginError(
                f"{self._name} was built for version {library.abi_version} of the interface to "
                f"opdeck's thread pool, and this opdeck has {runtime.ABI_VERSION}: upgrade opdeck, "
                "or build the plugin again with this one"
            )
        kernels: dict[str, Any] = runtime.kernels_of(library)
        return kernels

    def _build(self) -> str:
        supported = runtime.supported_builds()
        name = self._name
        built = [b for b in BUILDS if any(is_installed(f"{name}_{b}_{d}") for d in FLOAT_TYPES)]
        if not built:
            raise PluginError(
                f"{name} has no libraries: install its package, whose setup.py must give that name "
                "to kernel_extensions"
            )
        runnable = [build for build in built if build in supported]
        if not runnable:
            raise PluginError(
                f"this processor can run the builds {', '.join(supported)}, but {self._name} has "
                f"{', '.join(built)}: install its package again, with OPDECK_BUILDS unset"
            )
        fastest = BUILDS.index(current_build())
        no_faster = [build for build in runnable if BUILDS.index(build) <= fastest]
        if requested_build() and not no_faster:
            raise PluginError(
                f"OPDECK_CPU is {requested_build()!r}, but {name} has only {', '.join(built)}: "
                "install its package again, with OPDECK_BUILDS unset"
            )
        return no_faster[-1] if no_faster else runnable[0]

    def __repr__(self) -> str:
        return f"opdeck.CpuModule({self._name!r})"
