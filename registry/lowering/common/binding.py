"""Turning a family's methods into a back end's kernels."""

from abc import ABC
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from ...core.backend import BuiltInBackend, Kernel

K = TypeVar("K", bound=Kernel)

_SERVED: dict[Kernel, tuple[str, ...]] = {}


def serves(*ops: str) -> Callable[[K], K]:
    """Mark a method of a `Lowering` as the kernel of these ops."""

    def mark(method: K) -> K:
        _SERVED[method] = ops
        return method

    return mark


class Lowering(ABC):  # noqa: B024 - Each family declares its own primitives.
    """A family's kernels, written in terms of primitives that each back end supplies.

    Unless a primitive says otherwise, its arrays are C-contiguous and the one that it fills is not
    empty.
    """

    in_place: Collection[str] = ()
    """The ops whose `out` may be an input. Every back end's primitives must allow for that."""

    def kernels(self) -> Iterator[tuple[str, Kernel]]:
        """Yield each op's name with its kernel."""
        for base in type(self).__mro__:
            for name, member in vars(base).items():
                if callable(member):
                    yield from ((op, getattr(self, name)) for op in _SERVED.get(member, ()))

    def bind(self, backend: BuiltInBackend, **terms: Mapping[str, Any]) -> None:
        """Give `backend` the family's kernels. `terms` has, for some ops, their registration's."""
        for op, kernel in self.kernels():
            backend.kernel(op, **{"in_place": op in self.in_place, **terms.get(op, {})})(kernel)
