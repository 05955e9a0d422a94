"""Embeddings and sparse products: the ops that pick rows, and whose gradients add them up."""

from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import check_shape, counted, integer
from .common.index_checks import Fault, ignored_index, other_than, outside, refuse
from .samples import lookups as samples

# Checks and shapes


def _check_embedding(weight: Spec, ignore_index: Any) -> Arguments:
    check_shape("weight", weight, "V", "D")
    return {"ignore_index": ignored_index(ignore_index)}


def _check_ids(ids: Array, weight: Array, ignore_index: int | None) -> None:
    wrong = outside(ids, len(weight)) & other_than(ids, ignore_index)
    refuse(Fault("ids", ids, wrong, f"weight has {counted(len(weight), 'row')}"))


def _check_coo(data: Spec, row: Spec, col: Spec, b: Spec, num_rows: Any) -> Arguments:
    if data.ndim not in (1, 2):
        raise ValueError(f"data has shape {data.shape}, but must be (nnz,) or (B, nnz)")
    check_shape("row", row, *data.shape)
    check_shape("col", col, *data.shape)
    check_shape("b", b, *data.shape[:-1], "K", "N")
    return {"num_rows": integer("num_rows", num_rows, least=0)}


def _check_entries(row: Array, col: Array, b: Array, num_rows: int) -> None:
    def fault(name: str, indices: Array, count: int, because: str) -> Fault:
        return Fault(name, indices, outside(indices, count) & other_than(indices, -1), because)

    refuse(
        fault("row", row, num_rows, f"num_rows is {num_rows}"),
        fault("col", col, b.shape[-2], f"b has {counted(b.shape[-2], 'row')}"),
    )


# What the references share


def _entries(row: Array, col: Array) -> tuple[Array, Any, Any]:
    """Return where the entries are no padding, and their rows of the result and of `b`."""
    kept = (row != -1) & (col != -1)
    batch = np.nonzero(kept)[:-1]
    return kept, (*batch, row[kept]), (*batch, col[kept])


# The ops


@op(
    check=_check_embedding,
    check_values=_check_ids,
    outputs=lambda ids, weight: Spec((*ids.shape, weight.shape[1]), weight.dtype),
    roles={"ids": "index"},
    tolerance=0,
    samples=samples.embedding,
    workload=samples.tokens,
)
@added(api=2, samples=samples.long_embedding)
def embedding(ids: Array, weight: Array, *, ignore_index: int | None = None) -> Array:
    """Look up a row of `weight` for each id.

    Args:
        ids: Of any shape, from 0 to `V - 1`. Negative ids do not count from the end.
        weight: `(V, D)`.
        ignore_index: An id, in range or not, that gives a row of zeros and no gradient.

    Returns:
        `(*ids.shape, D)`.

    Example:
        >>> embedding([1, -1], [[1.0, 2.0], [3.0, 4.0]], ignore_index=-1)
        array([[3., 4.],
               [0., 0.]])
    """
    kept = ids != ignore_index
    y = np.zeros((*ids.shape, weight.shape[1]), weight.dtype)
    y[kept] = weight[ids[kept]]
    return y


@embedding.backward(wrt="weight", roles={"weight": "shape"}, tolerance=16, error_scale="absolute")
def embedding_backward(dy: Array, ids: Array, weight: Array, *, ignore_index: int | None) -> Array:
    """Add each row of `dy` to the row of its id."""
    kept = ids != ignore_index
    total = np.zeros(weight.shape, dy.dtype)
    np.add.at(total, ids[kept], dy[kept])
    return total


@op(
    check=_check_coo,
    check_values=_check_entries,
    outputs=lambda b, num_rows: Spec((*b.shape[:-2], num_rows, b.shape[-1]), b.dtype),
    roles={"row": "index", "col": "index"},
    error_scale="absolute",
    samples=samples.coo_matmul,
    workload=samples.graph,
)
@added(api=2, samples=samples.wide_coo_matmul)
def coo_matmul(data: Array, row: Array, col: Array, b: Array, *, num_rows: int) -> Array:
    """Multiply a sparse matrix, in coordinate form, by a dense one.

    Entries can be in any order, and duplicates add. One whose `row` or `col` is -1 is padding: its
    value is not used, and its gradient is 0.

    Args:
        data: The entries' values: `(nnz,)`, or `(B, nnz)` for a batch of matrices.
        row: Their rows, shaped like `data`.
        col: Their columns, shaped like `data`.
        b: `(K, N)`, or `(B, K, N)`.
        num_rows: How many rows the sparse matrix has.

    Returns:
        `(num_rows, N)`, or `(B, num_rows, N)`.

    Example:
        >>> coo_matmul([2.0, 3.0], [1, 1], [0, 1], [[1.0], [10.0]], num_rows=2)
        array([[ 0.],
               [32.]])
    """
    kept, rows, columns = _entries(row, col)
    y = np.zeros((*b.shape[:-2], num_rows, b.shape[-1]), b.dtype)
    np.add.at(y, rows, data[kept][:, None] * b[columns])
    return y


@coo_matmul.backward(wrt=("data", "b"), error_scale="absolute")
def coo_matmul_backward(
    dy: Array, data: Array, row: Array, col: Array, b: Array, *, wrt: tuple[str, ...]
) -> tuple[Array, Array]:
    """Sample `dy @ b.T` at the entries, and multiply the sparse matrix's transpose by `dy`."""
    kept, rows, columns = _entries(row, col)
    ddata, db = np.zeros_like(data), np.zeros_like(b)
    ddata[kept] = np.sum(dy[rows] * b[columns], axis=1)
    np.add.at(db, columns, data[kept][:, None] * dy[rows])
    return ddata, db
