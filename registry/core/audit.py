"""What is wrong with a plugin's kernels, as far as can be told without running them."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import NamedTuple

from .backend import Backend, backends
from .definition import STRICT_API
from .errors import PluginError, UnknownNameError
from .names import BACKWARD, BUILT_IN, PLUGIN
from .op import ops


class Flaw(NamedTuple):
    """A kernel that can never run, and what to do. One with no op may yet get one."""

    detail: str
    remedy: str
    has_op: bool
    meant: str | None = None
    """The op whose name is nearest, if it has none."""

    def __str__(self) -> str:
        return f"{self.detail}: {self.remedy}"


def flaws_of(backend: Backend) -> Iterator[Flaw]:
    """Yield a flaw for each kernel that has no op, or that its op cannot call."""
    for name in () if backend._built_in else list(backend._kernels):
        try:
            definition = ops.find(name)._definition
        except PluginError:
            continue  # That is reported as its own plugin's fault.
        except UnknownNameError:
            yield _without_an_op(backend, name)
            continue
        if fault := backend._misfit(definition):
            detail, _, remedy = fault.rpartition(": ")
            yield Flaw(detail, remedy, has_op=True)


def faults_around(op_name: str) -> Iterator[PluginError]:
    """Yield what keeps the back ends of an op's own package from running it, unnoticed."""
    package, bare = ops.origin(op_name), op_name.removeprefix(PLUGIN)
    for name in backends.names():
        if backends.is_built_in(name) or backends.origin(name) != package:
            continue
        try:
            backend = backends.find(name)
        except PluginError as error:
            yield error
            continue
        for flaw in flaws_of(backend) if backend._api >= STRICT_API else ():
            is_near = flaw.meant in (bare, bare + BACKWARD)
            if is_near and not backend._offers(ops.find(str(flaw.meant))._definition):
                yield PluginError(str(flaw))


def _without_an_op(backend: Backend, qualified_name: str) -> Flaw:
    written = qualified_name.removeprefix(PLUGIN)
    near = get_close_matches(written.removeprefix(BUILT_IN), ops.names(), n=1)
    remedy = "install the plugin that declares it"
    if near:
        needs_prefix = ops.is_built_in(near[0]) and not ops.is_reserved(near[0])
        remedy = f'write "{BUILT_IN * needs_prefix}{near[0]}" if that op is meant, or {remedy}'
    owner = "" if qualified_name.startswith(BUILT_IN) else " of any plugin"
    detail = f"{backend.name} has a kernel for {written!r}, which is no op{owner}"
    return Flaw(detail, remedy, has_op=False, meant=next(iter(near), None))
