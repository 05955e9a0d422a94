"""A call's array arguments, taken in but not yet converted."""

from collections.abc import Iterator, Sequence
from typing import Any

from .arrays import (
    PYTHON_VALUES,
    Array,
    DType,
    Spec,
    array_module,
    as_array,
    check_dtype,
    is_number,
    kernel_dtype,
    place_of,
    require_gpu,
)
from .definition import Arguments, Definition
from .dtypes import is_float, promote
from .targets import as_target
from .tree import map_leaves


class Intake:
    """The array arguments of one call, as NumPy or CuPy arrays on one device.

    Attributes:
        arrays: One per parameter: an array, a list of arrays, or None for one left out.
        place: "cpu" or "cuda:N".
        dtype: What the data is promoted to.
        numbers: The positions of the arguments that were Python numbers.
    """

    def __init__(self, definition: Definition, values: Sequence[Any], device: str | None) -> None:
        self._definition = definition
        # Python numbers and lists take their device and dtype from the arrays beside them.
        self._followers: set[int] = set()
        self.arrays = [self._take(*pair) for pair in zip(definition.arrays, values, strict=True)]
        self.numbers = [position for position, value in enumerate(values) if is_number(value)]
        self.place = self._common_place(device)
        self.dtype = self._common_dtype()

    def specs(self) -> Arguments:
        """Describe each argument as a kernel will get it."""

        def describe(name: str, argument: Any) -> Any:
            role = self._definition.roles[name]
            return map_leaves(
                lambda a: Spec(a.shape, kernel_dtype(role, a.dtype, self.dtype)), argument
            )

        named = zip(self._definition.arrays, self.arrays, strict=True)
        return {name: describe(name, argument) for name, argument in named}

    def on_device(self) -> list[Any]:
        """Return `arrays`, with Python values copied to the current GPU if the call runs there."""
        if self.place == "cpu":
            return self.arrays
        return list(map_leaves(array_module("cuda").asarray, self.arrays))

    def _take(self, name: str, value: Any) -> Any:
        if value is None:
            if self._definition.arrays[name] is not None and name != self._definition.mutates_if:
                raise TypeError(f"{name} is None, but must be an array")
            return None
        if name not in self._definition.lists:
            return self._take_one(name, name, value)
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{name} must be a list of arrays, not {type(value).__name__}")
        return [self._take_one(name, f"{name}[{i}]", item) for i, item in enumerate(value)]

    def _take_one(self, name: str, label: str, value: Any) -> Array:
        role, mutated = self._definition.roles[name], name in self._definition.mutates
        array = as_target(label, value) if mutated else as_array(label, value)
        check_dtype(label, role, array, self._definition.api)
        if mutated and role in ("data", "state", "float") and not is_float(array.dtype):
            raise TypeError(f"{label} has dtype {array.dtype}, but is updated with floats")
        if type(value) in PYTHON_VALUES:
            self._followers.add(id(array))
        return array

    def _each(self) -> Iterator[tuple[str, Array]]:
        for name, argument in zip(self._definition.arrays, self.arrays, strict=True):
            if argument is not None:
                for array in argument if isinstance(argument, list) else [argument]:
                    yield name, array

    def _common_place(self, device: str | None) -> str:
        placed = [(name, place_of(a)) for name, a in self._each() if id(a) not in self._followers]
        if len({place for _, place in placed}) > 1:
            listing = ", ".join(f"{name} is on {place}" for name, place in dict.fromkeys(placed))
            raise ValueError(f"{listing}, but all arrays must be on one device")
        if not placed and device == "cuda":
            require_gpu()
            return f"cuda:{array_module('cuda').cuda.Device().id}"
        if not placed:
            return "cpu"
        name, place = placed[0]
        if device and not place.startswith(device):
            raise ValueError(f"{name} is on {place}, but the op is pinned to {device}")
        return place

    def _common_dtype(self) -> DType:
        roles = self._definition.roles
        data = [a for name, a in self._each() if roles[name] in ("data", "shape")]
        leaders = [a for a in data if id(a) not in self._followers]
        return promote(*[array.dtype for array in leaders or data])
