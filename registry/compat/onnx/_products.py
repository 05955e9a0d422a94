"""Matrix products."""

from ... import ops
from ...core.arrays import Array
from ._operator import Node, operator, require


@operator("MatMul", "a", "b", falls_back=True)
def _matmul(a: Array, b: Array, node: Node) -> Array:
    return ops.matmul(a, node.frozen(1, b) if b.ndim == 2 else b)


@operator("Gemm", "a", "b", "c", falls_back=True)
def _gemm(
    a: Array,
    b: Array,
    c: Array,
    node: Node,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Array:
    require(node.opset >= 7 and b.ndim == 2 and (a.ndim == 2 or not transA))
    b = node.frozen(1, b)
    x, weight = a.T if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return ops.linear(x, weight, c)
    y = alpha * ops.linear(x, weight)
    if c is not None and beta != 0:
        y += beta * c
    return y
