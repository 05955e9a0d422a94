"""Stand-ins for arrays, on which a GPU kernel's Python is run to learn what it launches.

They have a shape and a place in a buffer, but no values. Whatever could depend on values, or would
run code that a trace does not see, raises an exception.
"""

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt

from ...core.arrays import Spec

SCRATCH = -1
"""The buffer that holds all the scratch arrays. Those of a call's own arrays count from 0."""

_ALIGNMENT = 256  # As cuBLAS likes its operands.


class Trace:
    """What a kernel has done so far.

    Attributes:
        steps: Its launches, library calls and clearings, in order.
        scratch_bytes: The most scratch memory that it has held at once.
    """

    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.scratch_bytes = 0
        self._live: weakref.WeakKeyDictionary[Placeholder, int] = weakref.WeakKeyDictionary()

    def allocate(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> "Placeholder":
        """Return a scratch array, which lies above all that are still in use."""
        start = -(-max(self._live.values(), default=0) // _ALIGNMENT) * _ALIGNMENT
        array = Placeholder(_as_shape(shape), dtype, self, SCRATCH, start)
        self._live[array] = start + array.nbytes
        self.scratch_bytes = max(self.scratch_bytes, start + array.nbytes)
        return array


class Address(NamedTuple):
    """Where a placeholder lies. Unlike the placeholder, it keeps no scratch memory in use."""

    buffer: int
    offset: int


class Clearing(NamedTuple):
    """The step that sets `size` bytes to 0."""

    start: Address
    size: int


class LibraryCall(NamedTuple):
    """The step that calls a library. `prepare` returns a function of its arrays' addresses."""

    prepare: Callable[[], Callable[..., None]]
    arrays: list[Address]


class Placeholder(Spec):
    """A C-contiguous array that starts `offset` bytes into a numbered buffer."""

    __slots__ = ("__weakref__", "_base", "buffer", "offset", "trace")
    __array_ufunc__ = None

    def __init__(
        self, shape: tuple[int, ...], dtype: npt.DTypeLike, trace: Trace, buffer: int, offset: int
    ) -> None:
        super().__init__(shape, dtype)
        self.trace, self.buffer, self.offset = trace, buffer, offset
        self._base: Placeholder | None = None

    @property
    def address(self) -> Address:
        """Where it starts."""
        return Address(self.buffer, self.offset)

    @property
    def itemsize(self) -> int:
        """The bytes in an element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all the elements."""
        return self.size * self.itemsize

    def reshape(self, *shape: Any) -> "Placeholder":
        """View it in another shape."""
        return self._view(self._outline().reshape(*shape).shape, self.dtype)

    def ravel(self) -> "Placeholder":
        """View it with one axis."""
        return self.reshape(self.size)

    def view(self, dtype: npt.DTypeLike) -> "Placeholder":
        """View its bytes as another dtype."""
        if (itemsize := np.dtype(dtype).itemsize) == self.itemsize:
            return self._view(self.shape, dtype)
        last, rest = divmod(self.shape[-1] * self.itemsize, itemsize)
        return self._refuse() if rest else self._view((*self.shape[:-1], last), dtype)

    def astype(self, dtype: npt.DTypeLike, *, copy: bool = True) -> "Placeholder":
        """Return it, if that takes no copy."""
        return self._refuse() if copy or np.dtype(dtype) != self.dtype else self

    def fill(self, value: int) -> None:
        """Set it to 0."""
        if not (type(value) is int and value == 0):
            self._refuse()
        self.trace.steps.append(Clearing(self.address, self.nbytes))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: int | slice) -> "Placeholder":
        rows, rest = range(len(self))[key], self.shape[1:]
        row_bytes = math.prod(rest) * self.itemsize
        if isinstance(rows, int):
            return self._view(rest, self.dtype, rows * row_bytes)
        if rows.step != 1:
            self._refuse()
        return self._view((len(rows), *rest), self.dtype, rows.start * row_bytes)

    def _view(self, shape: tuple[int, ...], dtype: npt.DTypeLike, skip: int = 0) -> "Placeholder":
        view = Placeholder(shape, dtype, self.trace, self.buffer, self.offset + skip)
        view._base = self  # Keeps its scratch memory in use.
        return view

    def _outline(self) -> Any:
        return np.empty(self.shape, "V0")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a placeholder has no values")

    __array__ = __array_function__ = __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


def _as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, tuple) else (shape,)))
