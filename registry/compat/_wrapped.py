"""What an op looks like once it is wrapped for a library that differentiates."""

import functools
from abc import ABC, abstractmethod
from typing import Any

from ..core.op import Op
from ..core.registry import registry


class Wrapped(ABC):
    """A function with an op's name, signature and docstring. It is pickled as the op is."""

    def __init__(self, op: Op[..., Any] | str) -> None:
        if not isinstance(op, (Op, str)):
            raise TypeError(f"wrap: got a {type(op).__name__}, but takes an op or an op's name")
        self._op = op if isinstance(op, Op) else registry.get(op)
        functools.update_wrapper(self, self._op, updated=())

    @abstractmethod
    def __call__(self, /, *arrays: Any, **options: Any) -> Any:
        """Run the op on the library's arrays."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._op,)

    def __repr__(self) -> str:
        return f"{type(self).__module__}.wrap({self._op!r})"
