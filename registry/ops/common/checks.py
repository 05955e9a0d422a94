"""Checks of options and of index values that all families use. The core adds the op's name."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...core.arrays import Array, Spec, SymbolicSize, to_host
from ...core.definition import flag as flag

T = TypeVar("T")

Sizes: TypeAlias = int | Sequence[int]
"""One int, or one for each spatial axis."""

# Beyond any array, yet small enough that kernels can add a few sizes without overflow.
LARGEST_SIZE = 2**48
# Up to this size, argmin and argmax together cost less than setting up one NumPy reduction.
_FEW_ELEMENTS = 4096


def integer(name: str, value: Any, least: int = 1, most: int = LARGEST_SIZE) -> int:
    """Return an option as an int from `least` to `most`."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    try:
        number: int = value if isinstance(value, SymbolicSize) else operator.index(value)  # type: ignore[assignment]
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be one integer") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} is {number}, but must be {bound}")
    return number


def real(name: str, value: Any) -> float:
    """Return an option as a float, which may be infinite or NaN."""
    if type(value) is float:  # Schedules pass here at every step, and the other tests are slow.
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large, and must fit in a float") from None


def positive(name: str, value: Any) -> float:
    """Return an option as a finite float above 0."""
    number = real(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} is {number}, but must be positive and finite")
    return number


def finite(name: str, value: Any) -> float:
    """Return an option as a float that is neither infinite nor NaN."""
    if not math.isfinite(number := real(name, value)):
        raise ValueError(f"{name} is {number}, but must be finite")
    return number


def non_negative(name: str, value: Any) -> float:
    """Return an option as a finite float of at least 0."""
    if not 0 <= (number := real(name, value)) < math.inf:
        raise ValueError(f"{name} is {number}, but must be finite and at least 0")
    return number


def proportion(name: str, value: Any) -> float:
    """Return an option as a float from 0 to 1."""
    if not 0 <= (number := real(name, value)) <= 1:
        raise ValueError(f"{name} is {number}, but must be from 0 to 1")
    return number


def choice(name: str, value: Any, *choices: str) -> str:
    """Return an option that is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")
    return value


def is_sequence(value: Any) -> bool:
    """Tell an option that has several values from one that has one."""
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(name: str, value: Any, rank: int, read: Callable[[str, Any], T]) -> tuple[T, ...]:
    """Return an option that is given once, or once for each of `rank` axes, as a tuple."""
    if type(value) is int or not is_sequence(value):
        return (read(name, value),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} is {value!r}, but must be one value, or one for each of {rank} spatial axes"
        )
    return tuple(read(f"{name}[{axis}]", item) for axis, item in enumerate(value))


def sizes(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """Return an option as one int for each of `rank` axes."""
    if type(value) is int:
        return (integer(name, value, least),) * rank
    return per_axis(name, value, rank, lambda label, item: integer(label, item, least))


def axis_of(name: str, array: Spec, axis: Any) -> int:
    """Return the option `axis` as the number, from 0, of one of an array's axes."""
    number = integer("axis", axis, least=-LARGEST_SIZE)
    if not -array.ndim <= number < array.ndim:
        raise ValueError(f"axis is {number}, but {name} has shape {array.shape}")
    return number % array.ndim


def check_shape(name: str, array: Spec | None, *sizes: int | str) -> None:
    """Refuse an array, unless it is left out, of another shape. A size that is a name is free."""
    if array is not None and (
        array.ndim != len(sizes)
        or any(type(s) is not str and s != own for s, own in zip(sizes, array.shape, strict=True))
    ):
        form = str(sizes).replace("'", "")
        raise ValueError(f"{name} has shape {array.shape}, but must be {form}")


def element(name: str, array: Array, faults: Array) -> str:
    """Name the first element of `array` where `faults` is true, as in `indices[0, 3] is 9`."""
    where = np.unravel_index(int(faults.argmax()), faults.shape)
    subscript = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{subscript} is {to_host(array[where])}"


def quick_range(array: Array) -> tuple[float, float] | None:
    """Return the least and greatest values of a small NumPy array, or None for any other array.

    Both are NaN if any element is.
    """
    if type(array) is np.ndarray and 0 < array.size <= _FEW_ELEMENTS and array.dtype.isnative:
        return array.item(array.argmin()), array.item(array.argmax())
    return None


def any_outside(indices: Array, count: int) -> bool:
    """Tell whether some index is not from 0 to `count - 1`."""
    if indices is None or indices.size == 0 or count == 0:
        return indices is not None and indices.size > 0
    if ends := quick_range(indices):
        return ends[0] < 0 or ends[1] >= count
    # Read as unsigned, a negative index is a large one, so that a single pass finds both faults.
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    return bool(unsigned.max() > min(count - 1, int(np.iinfo(indices.dtype).max)))


def check_indices(name: str, indices: Array, count: int, because: str) -> None:
    """Refuse any index that is not from 0 to `count - 1`; `because` ends the message."""
    if any_outside(indices, count):
        faults = (indices < 0) | (indices > min(count - 1, int(np.iinfo(indices.dtype).max)))
        raise IndexError(f"{element(name, indices, faults)}, but {because}")


def counted(count: int, noun: str) -> str:
    """Return "1 image" or "2 images"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
