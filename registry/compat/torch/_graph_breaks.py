"""The calls that `torch.compile` must leave out of its graph, and run as it would in eager mode.

It first tries each call on fake tensors, and breaks the graph if that raises NotImplementedError.
Any other error, then or later, would stop the program, and lose its type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_current_node

from ...core.definition import Arguments
from ...core.errors import INPUT_ERRORS
from ...core.tree import leaves
from ._operators import Operator


def is_trial() -> bool:
    """Tell whether `torch.compile` is trying a call on fake tensors."""
    return get_current_node() is not None


def trial(operator: Operator, tensors: Sequence[Any], options: Arguments) -> Any:
    """Run a call on fake tensors, or break the graph."""
    definition = operator.op._definition
    for name, value in options.items():
        if name in definition.varying:
            is_known = isinstance(value, torch.SymInt) and value.node.hint is not None
            if is_known and value >= 2**63:  # A seed can be.
                raise NotImplementedError(f"{definition.name}: {name} is too large for a tensor")
        elif name in definition.options and any(map(torch.is_tensor, leaves(value))):
            raise NotImplementedError(
                f"{definition.name}: {name} is a tensor or a NumPy value, but in a graph it must "
                "be made of Python's numbers"
            )
    try:
        return operator(tensors, options)
    except INPUT_ERRORS as error:
        raise NotImplementedError(*error.args) from error
