"""Which back ends are asked to run an op, and in what order."""

import itertools
from collections.abc import Iterable
from contextlib import suppress

from .backend import Backend
from .catalogue import backends
from .definition import Definition
from .errors import API_VERSION, PluginError

REFERENCE = Backend("reference", device="cpu", api=API_VERSION)
_DEFAULTS = {"cpu": "cython", "cuda": "cupy"}


def obstacle(backend: Backend, definition: Definition, device: str) -> str | None:
    """Say why a back end cannot run an op on arrays of a device, or return None if it may."""
    if backend.device != device:
        return f"it takes {backend.device} arrays, and these are on {device}"
    if backend is not REFERENCE and not backend._kernel_for(definition):
        return f"it has no kernel for {definition.name}"
    return None


def loadable_backends(names: Iterable[str] | None = None) -> list[Backend]:
    """Return some back ends or all, leaving out those of broken plugins."""
    found = []
    for name in backends.names() if names is None else names:
        with suppress(PluginError):
            found.append(backends.find(name))
    return found


def line_up(definition: Definition, device: str, preferred: tuple[str, ...]) -> list[Backend]:
    """Return the back ends to try in turn for a call that is pinned to none.

    The preferred ones come first, then the device's default. Only an op that the default lacks
    goes on to other plugins' back ends, and only a plugin's op goes on to its reference.
    """
    chosen = [backends.find(name) for name in preferred]
    default = backends.find(_DEFAULTS[device])
    if not obstacle(default, definition, device):
        chosen.append(default)
    else:
        chosen += loadable_backends(itertools.filterfalse(backends.is_built_in, backends.names()))
        if not definition.built_in:
            chosen.append(REFERENCE)
    return [b for b in dict.fromkeys(chosen) if not obstacle(b, definition, device)]
