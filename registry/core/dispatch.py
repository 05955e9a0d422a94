"""Which kernels are asked to run a call, and in what order."""

import functools
import itertools
from collections.abc import Iterable
from contextlib import suppress

from . import reference
from .abstract_eval import AbstractCall
from .additions import too_new, with_arguments_of
from .backend import Backend, BuiltInBackend, Offer, backends
from .definition import Definition
from .errors import API_VERSION, DispatchError, PluginError
from .names import qualify

REFERENCE = BuiltInBackend("reference", device="cpu")
DEFAULTS = {"cpu": "cython", "cuda": "cupy"}


def obstacle(backend: Backend, definition: Definition, device: str) -> str | None:
    """Say why a back end cannot run an op on arrays of a device, or return None if it may."""
    if backend.device != device:
        return f"it takes {backend.device} arrays, and these are on {device}"
    if backend is REFERENCE or backend._offers(definition):
        return None
    if qualify(definition.name, not definition.built_in) not in backend._kernels:
        return f"it has no kernel for {definition.name}"
    owner = "a plugin's" if definition.built_in else "the built-in"
    return f"its kernel is for {owner} {definition.name}, and not for {definition.qualified_name}"


def objection(backend: Backend, call: AbstractCall) -> str | None:
    """Say why a back end cannot run a call, or return None if it may."""
    reasons = [too_new(call, offer.api) for offer in backend._offers(call.definition)]
    outdated = reasons[0] if reasons and all(reasons) else None
    return obstacle(backend, call.definition, call.device) or outdated


def loadable_backends(names: Iterable[str] | None = None) -> list[Backend]:
    """Return some back ends or all, leaving out those of broken plugins."""
    found = []
    for name in backends.names() if names is None else names:
        with suppress(PluginError):
            found.append(backends.find(name))
    return found


def line_up(definition: Definition, device: str, preferred: tuple[str, ...]) -> tuple[Backend, ...]:
    """Return the back ends to try in turn for an op that is pinned to none.

    The preferred ones come first, then the device's default. Only an op that the default lacks
    goes on to other plugins' back ends, and only a plugin's op goes on to its reference.
    """
    return _line_up(definition, device, preferred, backends.state)


@functools.lru_cache(maxsize=1024)
def _line_up(
    definition: Definition, device: str, preferred: tuple[str, ...], _state: object
) -> tuple[Backend, ...]:
    chosen = [backends.find(name) for name in preferred]
    default = backends.find(DEFAULTS[device])
    if not obstacle(default, definition, device):
        chosen.append(default)
    else:
        chosen += loadable_backends(itertools.filterfalse(backends.is_built_in, backends.names()))
        if not definition.built_in:
            chosen.append(REFERENCE)
    return tuple(b for b in dict.fromkeys(chosen) if not obstacle(b, definition, device))


backends.on_change(_line_up.cache_clear)


def choose(
    call: AbstractCall, pinned: Backend | None, preferred: tuple[str, ...]
) -> tuple[dict[str, Offer], str]:
    """Return the kernels to try in turn, by their back ends' names, and why any were passed over.

    Each kernel takes all the op's arguments, whichever version it was written for.
    """
    definition = call.definition
    if pinned and (reason := objection(pinned, call)):
        raise DispatchError(f"{definition.name} is pinned to {pinned.name}, but {reason}")
    offers, passed_over = {}, ""
    for backend in (pinned,) if pinned else line_up(definition, call.device, preferred):
        if offer := _offer(backend, call):
            offers[backend.name] = offer
        else:
            passed_over += f"; {backend.name} was passed over: {objection(backend, call)}"
    return offers, passed_over


def _offer(backend: Backend, call: AbstractCall) -> Offer | None:
    definition = call.definition
    for offer in backend._offers(definition):
        if offer.api == API_VERSION:
            return offer
        if not too_new(call, offer.api):
            return offer._replace(kernel=with_arguments_of(offer.api, definition, offer.kernel))
    if backend is REFERENCE:
        return Offer(reference.as_kernel(definition, call.kernel_outputs), API_VERSION)
    return None
