"""A graph as a list of steps, in which several can be replaced by one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import is_float
from ._operator import DECLINED, require

Values: TypeAlias = dict[str, Any]


@dataclass(eq=False)
class Step:
    """A node, or several that are fused.

    Attributes:
        kind: The operator's name, or the fusion's. It is empty if the meaning is not ONNX's own,
            or lies in a subgraph.
        inputs: The operands' names, in order.
        outputs: The results' names.
        reads: Every name that must have a value when it runs.
        run: Adds the results to the values.
        attributes: The node's, with their defaults, or what a fusion tells later ones.
        node: The evaluator's node, unless this is a fusion.
    """

    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    reads: set[str]
    run: Callable[[Values], None]
    attributes: dict[str, Any] = field(default_factory=dict)
    node: Any = None


def _captured(node: Any) -> set[str]:
    """Return the names that a node's subgraphs read from the graphs around them."""
    captured = set()
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            free = {output.name for output in graph.output}
            for inner in reversed(graph.node):
                free.difference_update(inner.output)
                free.update(inner.input, _captured(inner))
            captured |= free - {own.name for own in (*graph.input, *graph.initializer)}
    return captured - {""}


def step_of(node: Any, standard: bool) -> Step:
    """Return the step that runs one of an evaluator's nodes."""
    inputs, outputs, needs_context = list(node.input), list(node.output), node.need_context()
    captured = _captured(node.onnx_node)

    def run(values: Values) -> None:
        # Given more than this, onnx would let an outer value replace a subgraph's own of that name.
        context = {"context": {name: values[name] for name in captured}} if needs_context else {}
        results = node.run(*[values[name] for name in inputs], **context)
        values.update(zip(outputs, results, strict=False))
        values[""] = None  # The name of an input or output that is left out.

    kind = node.op_type if standard and not node.has_subgraph else ""
    attributes = {name: getattr(node, name) for name in node.attributes_names_}
    return Step(kind, inputs, outputs, {*inputs, *captured} - {""}, run, attributes, node)


class Graph:
    """Steps in the order that they run, with the values that are known beforehand."""

    def __init__(self, steps: Iterable[Step], constants: Values, outputs: Iterable[str]) -> None:
        self.constants = constants
        self._outputs = set(outputs)
        self._places: dict[Step, int] = {}
        self._writers: dict[str, Step] = {}
        self._readers: defaultdict[str, set[Step]] = defaultdict(set)
        for place, step in enumerate(steps):
            self._add(step, place)

    def steps(self) -> list[Step]:
        """Return the steps in order."""
        return sorted(self._places, key=self._places.__getitem__)

    def writer(self, name: str) -> Step | None:
        """Return the step that gives a value."""
        return self._writers.get(name)

    def floats(self, name: str) -> Array | None:
        """Return a value if it is a constant floating-point array."""
        value = self.constants.get(name)
        return value if isinstance(value, np.ndarray) and is_float(value.dtype) else None

    def can_fuse(self, parts: Iterable[Step], last: Step) -> bool:
        """Tell whether nothing but the parts reads the results of those before the last."""
        parts = {*parts, last}
        names = (name for part in parts - {last} for name in part.outputs)
        return all(name not in self._outputs and self._readers[name] <= parts for name in names)

    def fuse(
        self,
        parts: Iterable[Step],
        kind: str,
        inputs: Sequence[str],
        function: Callable[..., Array],
        **attributes: Any,
    ) -> None:
        """Replace steps by a function of the `inputs`, which gives the last one's result.

        Shapes and dtypes are not known yet, so the function may decline, and then the parts run.
        It is called only if the first input has the dtype of the parts' constants.
        """
        ordered = sorted(set(parts), key=self._places.__getitem__)
        output, place = ordered[-1].outputs[0], self._places[ordered[-1]]
        inner = {name for part in ordered[:-1] for name in part.outputs}
        reads = {name for part in ordered for name in part.reads} - inner
        dtypes = {array.dtype for array in map(self.floats, reads) if array is not None}

        def run(values: Values) -> None:
            try:
                dtype = values[inputs[0]].dtype
                require(is_float(dtype) and dtypes <= {dtype})
                values[output] = function(*[values[name] for name in inputs])
            except DECLINED:
                for part in ordered:
                    part.run(values)
                for name in inner:
                    del values[name]

        for part in ordered:
            self._remove(part)
        self._add(Step(kind, inputs, [output], reads, run, attributes), place)

    def _add(self, step: Step, place: int) -> None:
        self._places[step] = place
        self._writers.update((name, step) for name in step.outputs if name)
        for name in step.reads:
            self._readers[name].add(step)

    def _remove(self, step: Step) -> None:
        del self._places[step]
        for name in step.outputs:
            self._writers.pop(name, None)
        for name in step.reads:
            self._readers[name].remove(step)
