"""An evaluator that optimises its graph before it runs it."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator

from ...core.tree import leaves
from ._graph import Graph, Step, Values, step_of
from ._idioms import fuse_idioms
from ._layers import fuse_layers
from ._operator import OPERATORS

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_FUSING_OPSET = 7  # Before it, arithmetic broadcast by attributes.
_MOST_PLANS = 4  # Each holds its own folded weights.


def _needed(steps: Sequence[Step], outputs: Iterable[str]) -> list[Step]:
    """Return the steps that the outputs depend on."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            kept.append(step)
            wanted |= step.reads
    return kept[::-1]


def _fold_constants(steps: Iterable[Step], constants: Values) -> list[Step]:
    """Run the steps whose results never change into `constants`, and return the others."""
    others = []
    for step in steps:
        if step.kind and not step.kind.startswith(_RANDOM) and step.reads <= constants.keys():
            step.run(constants)
        else:
            others.append(step)
    return others


def _owner(value: Any) -> int:
    """Identify the array whose memory a view shares."""
    while isinstance(getattr(value, "base", None), np.ndarray):
        value = value.base
    return id(value)


def _assigns_once(nodes: Iterable[Any], given: Iterable[str]) -> bool:
    """Tell whether each name has one value. ONNX demands that, but its evaluator does not."""
    seen = set(given)
    for node in nodes:
        seen.update(node.input)
        if not seen.isdisjoint(filter(None, node.output)):
            return False
        seen.update(node.output)
    return True


class _Plan:
    """The steps that give some outputs, each with the values that die after it."""

    def __init__(
        self, steps: Sequence[Step], constants: Values, outputs: Sequence[str], fusing: bool
    ) -> None:
        graph = Graph(_fold_constants(_needed(steps, outputs), constants), constants, outputs)
        if fusing:
            fuse_idioms(graph)
            fuse_layers(graph)
        live = {"", *outputs}
        self.schedule: list[tuple[Step, set[str]]] = []
        for step in reversed(graph.steps()):
            self.schedule.append((step, {*step.reads, *step.outputs} - live))
            live |= step.reads
        self.schedule.reverse()
        self._outputs = outputs
        self._constants = {name: value for name, value in constants.items() if name in live}
        self._owners = set(map(_owner, leaves(list(self._constants.values()))))
        written = {name for step in graph.steps() for name in step.outputs}
        self.inputs = live - written - self._constants.keys()

    def run(self, feeds: Values) -> list[Any]:
        values = feeds | self._constants
        for step, dead in self.schedule:
            step.run(values)
            for name in dead:
                values.pop(name, None)
        return [self._released(values[name]) for name in self._outputs]

    def _released(self, value: Any) -> Any:
        """Return a result in C order, and in memory that the plan does not keep."""
        if isinstance(value, list):
            return list(map(self._released, value))
        if isinstance(value, np.ndarray):
            return value.copy() if _owner(value) in self._owners else np.asarray(value, order="C")
        return value


class Evaluator(ReferenceEvaluator):  # type: ignore[misc]
    """onnx's `ReferenceEvaluator` with `OPERATORS`, which optimises the graph on its first run.

    It folds constants, folds batch norms, biases, residuals and activations into products,
    recognises spelled-out activations, layer norms and attention, and frees each value after its
    last use. It takes its base class's arguments, and any `new_ops` come before opdeck's.
    """

    def __init__(
        self,
        proto: Any,
        opsets: dict[str, int] | None = None,
        functions: Sequence[Any] | None = None,
        verbose: int = 0,
        new_ops: Sequence[type[Any]] | None = None,
        **options: Any,
    ) -> None:
        operators = [*(new_ops or ()), *OPERATORS]
        proto = os.fspath(proto) if isinstance(proto, os.PathLike) else proto
        super().__init__(proto, opsets, functions, verbose, operators, **options)
        self._plannable = (
            not self.has_linked_attribute
            and _assigns_once(self.rt_nodes_, [*self.input_names, *self.rt_inits_])
            # There is no telling which values a caller's operator reads from its context.
            and all(self._is_standard(node) for node in self.rt_nodes_ if node.need_context())
        )
        self._plans: dict[tuple[tuple[str, ...], frozenset[str]], _Plan] = {}

    def run(
        self, output_names: Sequence[str] | None, feed_inputs: Values, *more: Any, **options: Any
    ) -> Any:
        """Return the named values, or with None the model's outputs.

        A run that logs, checks shapes or has any further argument goes node by node.
        """
        watching = self.verbose or getattr(self, "check_shape_annotations_", False)
        if self._plannable and not (watching or more or any(options.values())):
            outputs = tuple(self.output_names if output_names is None else output_names)
            plan = self._plan(outputs, self.rt_inits_.keys() & feed_inputs.keys())
            if plan.inputs <= feed_inputs.keys():  # Otherwise onnx says what is missing.
                return plan.run(dict(feed_inputs))
        return super().run(output_names, feed_inputs, *more, **options)

    def _plan(self, outputs: tuple[str, ...], overridden: Collection[str]) -> _Plan:
        key = outputs, frozenset(overridden)
        plan = self._plans.get(key)
        if plan is None:
            steps = [step_of(node, self._is_standard(node)) for node in self.rt_nodes_]
            held = {name: a for name, a in self.rt_inits_.items() if name not in overridden}
            fusing = self.opsets.get("", 0) >= _FUSING_OPSET
            plan = _Plan(steps, held | {"": None}, outputs, fusing)
            self._plans = dict([*self._plans.copy().items(), (key, plan)][-_MOST_PLANS:])
        return plan

    def _is_standard(self, node: Any) -> bool:
        replaced = ("", node.op_type) in self.new_ops_ and type(node) not in OPERATORS
        return node.domain == "" and not replaced
