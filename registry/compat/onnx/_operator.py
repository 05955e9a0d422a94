"""Making an operator of a function, and handing what it cannot serve to onnx's own."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ...core.arrays import Array
from ...core.definition import ByName
from ...core.dtypes import is_float
from ...core.frozen import freeze
from ._constants import constants_beside

OPERATORS: list[type[Any]] = []


class UnservedError(Exception):
    """opdeck has no op for this case."""


DECLINED = (UnservedError, ValueError, TypeError, IndexError)
"""How a case is declined. Ops raise the last three before they write anything."""


def require(served: object) -> None:
    """Decline the case unless `served` is true."""
    if not served:
        raise UnservedError


class Node(OpRun):  # type: ignore[misc]
    """A node that a function serves.

    Attributes:
        opset: The model's version of the default domain.
        outputs: How many results the node has.
        given: The attributes that the node sets. onnx fills in the newest opset's defaults.
    """

    op_domain = ""
    _function: ClassVar[ByName]
    _inputs: ClassVar[Sequence[str]]

    def __init__(self, onnx_node: Any, run_params: dict[str, Any], schema: Any = None) -> None:
        super().__init__(onnx_node, run_params, schema)
        self.opset: int = run_params["opsets"][""]
        self.outputs = len(onnx_node.output)
        self.given = {attribute.name for attribute in onnx_node.attribute}
        self._frozen: dict[int, Array] = {}

    def frozen(
        self, position: int, array: Array, arrange: Callable[[Array], Array] = np.asanyarray
    ) -> Array:
        """Return an input, arranged. If it is the model's own constant, that is kept frozen."""
        constants, name = constants_beside(self), self.input[position]
        if name not in constants or array is not constants[name]:
            return arrange(array)
        kept = self._frozen.get(position)
        # A `ModelContainer`'s arrays, for one, are still the caller's to update.
        if kept is None or (array.flags.writeable and not np.array_equal(arrange(array), kept)):
            kept = self._frozen[position] = freeze(arrange(array))
        return kept

    def _run(self, *arrays: Array, **attributes: Any) -> tuple[Array, ...]:
        named = dict.fromkeys(self._inputs) | dict(zip(self._inputs, arrays, strict=False))
        result = self._function(attributes | named | {"node": self})
        first, *others = result if isinstance(result, tuple) else (result,)
        narrow = arrays[0].dtype if is_float(first.dtype) else first.dtype
        return (first.astype(narrow, copy=False), *others)[: self.outputs]


class _FallingBack(Node):
    """A node that onnx's own operator runs whenever the function declines."""

    def __init__(self, onnx_node: Any, run_params: dict[str, Any], schema: Any = None) -> None:
        super().__init__(onnx_node, run_params, schema)
        names = self._function.names
        self._understood = not any(self.input[len(self._inputs) :]) and (
            names is None or self.given.issubset(names)
        )
        self._fallbacks: dict[tuple[Any, ...], Any] = {}

    def run(self, *arrays: Array, linked_attributes: Any = None) -> Any:
        """Return the node's results."""
        try:
            require(self._understood and is_float(arrays[0].dtype))
            return super().run(*arrays, linked_attributes=linked_attributes)
        except DECLINED:
            return self._fall_back(arrays, linked_attributes)

    def _fall_back(self, arrays: Sequence[Array], attributes: Any) -> tuple[Array, ...]:
        feeds = {name: a for name, a in zip(self.input, arrays, strict=True) if a is not None}
        dtypes = tuple(array.dtype for array in feeds.values())
        if dtypes not in self._fallbacks:
            # An operator that onnx defines as a function can need its inputs' types.
            types = map(helper.np_dtype_to_tensor_dtype, dtypes)
            inputs = list(map(helper.make_tensor_value_info, feeds, types, [None] * len(feeds)))
            graph = helper.make_graph([self.onnx_node], self.op_type, inputs, [])
            self._fallbacks[dtypes] = ReferenceEvaluator(graph, opsets=self.run_params["opsets"])
        (node,) = self._fallbacks[dtypes].rt_nodes_
        linked = {"linked_attributes": attributes} if attributes else {}
        return tuple(node.run(*arrays, **linked))


def operator(
    name: str, *inputs: str, falls_back: bool = False
) -> Callable[[Callable[..., Any]], None]:
    """Add a function of the `inputs`, and of whichever attributes it names, to OPERATORS.

    It is also given the `node`, if it names that. With `falls_back`, onnx's own operator takes data
    that is not floating-point, attributes that the function does not name, and what it declines.
    """

    def add(function: Callable[..., Any]) -> None:
        members = {"_function": ByName(function), "_inputs": inputs, "__module__": __package__}
        OPERATORS.append(type(name, (_FallingBack if falls_back else Node,), members))

    return add
