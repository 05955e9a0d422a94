"""The registry: ops by name, and the settings that steer their dispatch."""

import copyreg
from contextlib import AbstractContextManager
from typing import Any

from . import modes
from .arrays import DEVICES
from .backend import backends
from .explanation import Explanation, explain
from .op import Op, ops, pinned_op


class Registry:
    """Finds ops, opdeck's own and those of installed plugins. `opdeck.registry` is the only one."""

    def get(self, name: str, device: str | None = None, backend: str | None = None) -> Op[..., Any]:
        """Return an op. Unless pinned, it chooses a kernel by the device of its arrays.

        Args:
            name: The op's name. If it is not reserved, a plugin's op of that name comes before a
                built-in one; "opdeck.<name>" and "plugin.<name>" find only the one or the other.
            device: "cpu" or "cuda", to refuse arrays that are anywhere else.
            backend: The only back end that may run it.
        """
        found = ops.find(name)
        if device is None and backend is None:
            return found
        if device is not None and device not in DEVICES:
            raise ValueError(f"{name}: device is {device!r}, but must be 'cpu' or 'cuda'")
        pinned = None if backend is None else backends.find(backend)
        if pinned and device not in (None, pinned.device):
            raise ValueError(f"{name}: device is {device!r}, but {backend} is for {pinned.device}")
        return pinned_op(found._definition, pinned.device if pinned else device, pinned)

    def names(self) -> list[str]:
        """List every op's name, importing no plugin."""
        return ops.names()

    def explain(self, name: str, /, *arrays: Any, **options: Any) -> Explanation:
        """Say which kernel would run a call, and why each other one would not.

        Only a kernel can tell whether it declines, so this runs the call, on copies of whatever
        it writes to.
        """
        return explain(ops.find(name), arrays, options)

    def prefer(self, backend: str) -> AbstractContextManager[None]:
        """Try a back end first, within a `with` block, in this thread or task only."""
        backends.find(backend)
        return modes.preferring(backend)

    def verifying(self) -> AbstractContextManager[None]:
        """Hold every call in a `with` block to its reference, and raise `MismatchError` if off."""
        return modes.changed(verifying=True)

    def unchecked(self) -> AbstractContextManager[None]:
        """Skip, in a `with` block, the checks of values that make a GPU wait. The CPU's stay."""
        return modes.changed(unchecked=True)

    def __reduce__(self) -> str:
        return "registry"

    def __repr__(self) -> str:
        return "<opdeck registry>"


registry = Registry()
# Pickled ops refer to the registry, and must do so by its public name.
registry.__module__ = __name__.partition(".")[0]


def _by_name(op: Op[..., Any]) -> tuple[Any, ...]:
    return registry.get, (op._definition.qualified_name, op.device, op.backend)


copyreg.pickle(Op, _by_name)
