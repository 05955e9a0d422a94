"""Catches a kernel that writes where it must not, or fails to write where it must."""

from typing import Any

import numpy as np

from ..core.arrays import Array, array_module, device_of, to_host
from ..core.backend import Kernel
from ..core.definition import Definition
from ..core.errors import MismatchError
from ..core.tree import leaves, map_leaves

_BAND = 256  # Bytes on each side: several of the widest vectors.
# All ones is NaN or -1, so that a stray read shows as well. The other is an unlikely finite value.
_POISONS = (0xFF, 0x5A)


class _Guarded:
    """An array like `model`, in the middle of a buffer that is full of one byte."""

    def __init__(self, model: Array, poison: int) -> None:
        self._poison = poison
        size = model.nbytes + 2 * _BAND
        self._buffer = array_module(device_of(model)).full(size, poison, np.uint8)
        self.array = self._buffer[_BAND:-_BAND].view(model.dtype).reshape(model.shape)

    def holding(self, values: Array) -> "_Guarded":
        """Copy `values` in."""
        self.array[...] = values
        return self

    def bands_are_intact(self) -> bool:
        """Tell whether the bytes on both sides are untouched."""
        buffer = to_host(self._buffer)
        return bool((np.append(buffer[:_BAND], buffer[-_BAND:]) == self._poison).all())

    def still_poisoned(self) -> Array:
        """Return, for each element, whether all its bytes are the poison."""
        raw = to_host(self._buffer)[_BAND:-_BAND].reshape(*self.array.shape, self.array.itemsize)
        return (raw == self._poison).all(axis=-1)


def same_bits(first: Array, second: Array) -> bool:
    """Tell whether two arrays are the same, NaNs and the signs of zeros included."""
    first, second = to_host(first), to_host(second)
    return bool(first.shape == second.shape and first.tobytes() == second.tobytes())


def guard(definition: Definition, kernel: Kernel) -> Kernel:
    """Wrap a kernel to run on guarded copies, once with each poison in its outputs."""

    def run_once(arrays: list[Any], out: Any, options: Any, poison: int) -> tuple[Any, Any, Any]:
        inputs = map_leaves(lambda a: _Guarded(a, poison).holding(a), arrays)
        outputs = map_leaves(lambda a: _Guarded(a, poison), out)
        exposed, exposed_out = map_leaves(lambda guarded: guarded.array, (inputs, outputs))
        returned = kernel(*exposed, out=exposed_out, **options)
        for name, given, used in zip(definition.arrays, arrays, inputs, strict=True):
            for original, guarded in zip(leaves(given), leaves(used), strict=True):
                if not guarded.bands_are_intact():
                    raise MismatchError(f"it wrote outside {name}")
                if name not in definition.mutates and not same_bits(original, guarded.array):
                    raise MismatchError(f"it changed its input {name}")
        if not all(guarded.bands_are_intact() for guarded in leaves(outputs)):
            raise MismatchError("it wrote outside out")
        return exposed, outputs, returned

    def guarded_kernel(*arrays: Any, out: Any, **options: Any) -> Any:
        (used, outputs, returned), (_, others, _) = (
            run_once(list(arrays), out, options, poison) for poison in _POISONS
        )
        for first, second in zip(leaves(outputs), leaves(others), strict=True):
            unwritten = first.still_poisoned() & second.still_poisoned()
            if unwritten.any():
                raise MismatchError(f"it left out{np.argwhere(unwritten)[0].tolist()} unwritten")
            if not same_bits(first.array, second.array):
                raise MismatchError(
                    "two runs differ: it is not repeatable, or reads out or outside its inputs"
                )
        map_leaves(_assign, out, map_leaves(lambda guarded: guarded.array, outputs))
        for name, given, changed in zip(definition.arrays, arrays, used, strict=True):
            if name in definition.mutates:
                map_leaves(_assign, given, changed)
        return returned

    return guarded_kernel


def _assign(target: Array, values: Array) -> None:
    target[...] = values
