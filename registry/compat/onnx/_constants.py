"""Finding the arrays that a model itself holds."""

import inspect
from typing import Any

from onnx.reference import ReferenceEvaluator

from ...core.arrays import Array

_KEY = "opdeck.constants"


def constants_beside(node: Any) -> dict[str, Array]:
    """Return the initializers and Constant nodes' values of the graph that a node is running in.

    An input is constant only if it is the very array found here, since a feed can take its name.
    """
    shared = node.run_params  # One dictionary for all of an evaluator's nodes.
    if _KEY not in shared:
        shared[_KEY] = _constants_of(_evaluator_of(shared["log"]))
    constants: dict[str, Array] = shared[_KEY]
    return constants


def _evaluator_of(log: Any) -> Any:
    """Return the evaluator that made a logging function, which is a node's only link to it."""
    enclosed = inspect.getclosurevars(log).nonlocals.values() if inspect.isfunction(log) else ()
    return next((value for value in enclosed if isinstance(value, ReferenceEvaluator)), None)


def _constants_of(evaluator: Any) -> dict[str, Array]:
    if evaluator is None:
        return {}
    return dict(evaluator.rt_inits_) | {
        node.output[0]: node.run()[0]
        for node in evaluator.rt_nodes_
        if (node.domain, node.op_type) == ("", "Constant")
        and ("", "Constant") not in evaluator.new_ops_
        and not node.has_linked_attribute
    }
