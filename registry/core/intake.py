"""A call's array arguments, taken in but not yet converted."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .arrays import (
    PYTHON_VALUES,
    Array,
    Converted,
    DType,
    Role,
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

Operand: TypeAlias = tuple[str, Role, Array, bool]
"""One array of a call: its argument's name, its role, the array, and whether it is a follower.

A follower was a Python number or list, and takes its device and dtype from the arrays beside it.
"""


class Intake:
    """The array arguments of one call, as NumPy or CuPy arrays on one device.

    Attributes:
        definition: The op.
        arrays: One per parameter: an array, a list of arrays, or None for one left out.
        operands: The same arrays, in a flat list.
        dtypes: Their dtypes.
        contiguous: Whether all of them are C-contiguous.
        numbers: The positions of the arguments that were Python numbers.
        stacked: Whether a list was given for an argument that is one array.
        updated: Each array that is updated, as it was given and as it was taken in.
        place: "cpu" or "cuda:N".
    """

    def __init__(self, definition: Definition, values: Sequence[Any], device: str | None) -> None:
        self.definition = definition
        self.operands: list[Operand] = []
        self._scalars: set[int] = set()
        self.dtypes: list[DType] = []
        self.contiguous, self.stacked = True, False
        self.updated: list[tuple[Any, Array]] = []
        self.arrays = list(map(self._take, definition.arrays, values))
        self.numbers = [position for position, value in enumerate(values) if is_number(value)]
        self.place = self._common_place(device)

    def specs(self) -> Arguments:
        """Describe each argument as a kernel will get it."""
        data = self._common_dtype()
        specs: Arguments = dict.fromkeys(self.definition.arrays)
        lists = self.definition.lists
        if lists:
            named = zip(specs, self.arrays, strict=True)
            specs |= {name: [] for name, argument in named if isinstance(argument, list)}
        for name, role, array, _ in self.operands:
            own, dtype = array.dtype, kernel_dtype(role, array.dtype, data)
            spec = Spec(array.shape, dtype) if dtype == own else Converted(array.shape, dtype, own)
            if name in lists:
                specs[name].append(spec)
            else:
                specs[name] = spec
        return specs

    def on_device(self) -> list[Any]:
        """Return `arrays`, with numbers and lists copied to the current GPU for a call there."""
        if self.place == "cpu":
            return self.arrays
        return list(map_leaves(array_module("cuda").asarray, self.arrays))

    def _take(self, name: str, value: Any) -> Any:
        if value is None:
            if name not in self.definition.nullable:
                raise TypeError(f"{name} is None, but must be an array")
            return None
        if name not in self.definition.lists:
            self.stacked |= type(value) is list
            return self._take_one(name, name, value)
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{name} must be a list of arrays, not {type(value).__name__}")
        return [self._take_one(name, f"{name}[{i}]", item) for i, item in enumerate(value)]

    def _take_one(self, name: str, label: str, value: Any) -> Array:
        definition = self.definition
        role, mutated = definition.roles[name], name in definition.mutates
        array = as_target(label, value) if mutated else as_array(label, value)
        # An empty list arrives as float64, and is still a list of indices.
        if name in definition.floating_indices and is_float(array.dtype) and array.size:
            role = "float"
        check_dtype(label, role, array, definition.api)
        if mutated and role in ("data", "state", "float") and not is_float(array.dtype):
            raise TypeError(f"{label} has dtype {array.dtype}, but is updated with floats")
        if mutated:
            self.updated.append((value, array))
        if isinstance(value, np.generic):
            self._scalars.add(len(self.operands))
        self.operands.append((name, role, array, type(value) in PYTHON_VALUES))
        self.dtypes.append(array.dtype)
        self.contiguous &= array.flags.c_contiguous
        return array

    def _common_place(self, device: str | None) -> str:
        # A NumPy scalar has a dtype of its own, but no device.
        placed = [
            (name, place_of(array))
            for number, (name, _, array, follows) in enumerate(self.operands)
            if not follows and number not in self._scalars
        ]
        if not placed and device == "cuda":
            require_gpu()
            return f"cuda:{array_module('cuda').cuda.Device().id}"
        if not placed:
            return "cpu"
        name, place = placed[0]
        for _, other in placed:
            if other != place:
                listing = ", ".join(f"{n} is on {where}" for n, where in dict.fromkeys(placed))
                raise ValueError(f"{listing}, but all arrays must be on one device")
        if device and not place.startswith(device):
            raise ValueError(f"{name} is on {place}, but the op is pinned to {device}")
        return place

    def _common_dtype(self) -> DType:
        leaders: list[DType] = []
        followers: list[DType] = []
        for _, role, array, follows in self.operands:
            if role in ("data", "shape"):
                (followers if follows else leaders).append(array.dtype)
        return promote(*leaders or followers)
