"""Any op as a function of tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core.op import Op
from ...core.registry import registry
from ._operators import operator_for


def wrap(op: Op[..., Any] | str) -> Callable[..., Any]:
    """Return an op, or the op of that name, as a function of tensors that autograd can follow.

    It takes the op's arguments, but for `out`, and shares the tensors' memory. It is registered as
    `torch.ops.opdeck.<name>`, whose arguments `wrap(op).flatten(*tensors, **options)` returns. A
    built-in op whose name is not reserved is `torch.ops.opdeck_ops.<name>` instead.
    """
    found = op if isinstance(op, Op) else registry.get(op)
    operator = operator_for(found)

    @functools.wraps(found._definition.function, updated=())
    def function(*tensors: Any, **options: Any) -> Any:
        return operator(*tensors, **options)

    function.flatten = operator.flatten  # type: ignore[attr-defined]
    return torch.compiler.disable(function)  # type: ignore[no-any-return]
