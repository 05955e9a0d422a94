"""The GPU's primitives for matrix products."""

import itertools
import math
from collections.abc import Sequence

from ..core.arrays import Array, Spec
from ..core.dtypes import DType, arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.contractions import Axis, Contraction
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.products import NO_EPILOGUE, Epilogue, Products
from .common.division import denominator
from .common.launching import BLOCK, backend, blocks_for, index_dtype
from .common.products import LARGEST_SIZE, Matrices, Product, multiply
from .common.sums import sum_into
from .module import CudaModule

_module = CudaModule(SOURCES / "products.cu")
_STRIDE = Struct("products.cu", "Stride")
_SOURCE = Struct("products.cu", "Source")
_PER_THREAD, _MOST_AXES = 4, 6  # As in products.cu.
_MOST_SUMS = 2**24  # 64 MB of float32, which a 16-bit result passes through before its epilogue.


def _in_memory_order(array: Array) -> Array:
    """View an array with its longest steps first, which makes a transposed view C-contiguous."""
    if isinstance(array, Spec) or array.flags.c_contiguous:
        return array
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def _matrices(rows: int, row_step: int, columns: int, column_step: int) -> Matrices | None:
    """Describe a matrix for cuBLAS, or return None if neither of its axes is dense."""
    if column_step == 1 or columns == 1:
        found = Matrices(max(row_step, columns))
    elif row_step == 1 or rows == 1:
        found = Matrices(max(column_step, rows), transposed=True)
    else:
        return None
    return found if found.leading <= LARGEST_SIZE else None


def _operands(axes: Contraction) -> tuple[Matrices | None, Matrices | None]:
    _, rows, columns, (depth,) = axes
    return (
        _matrices(rows.size, rows.a, depth.size, depth.a),
        _matrices(depth.size, depth.b, columns.size, columns.b),
    )


def _multiply_batch(a: Array, b: Array, axes: Contraction, out: Array, start: int = 0) -> None:
    """Give cuBLAS the batch's longest axis, once for each place on the others.

    The first operand begins `start` elements into `a`.
    """
    left, right = _operands(axes)
    assert left
    assert right
    batch, shape = axes.batch or (Axis(1, 0, 0),), (axes.rows.size, axes.columns.size)
    sizes = [*(axis.size for axis in batch), *shape]
    walks = sorted((*axis, math.prod(sizes[i + 1 :])) for i, axis in enumerate(batch))
    count, *strides = walks.pop()
    for place in itertools.product(*(range(size) for size, *_ in walks)):
        offsets = [start, 0, 0]
        for index, (_, *steps) in zip(place, walks, strict=True):
            offsets = [offset + index * step for offset, step in zip(offsets, steps, strict=True)]
        parts = zip((left, right, Matrices(shape[1])), strides, offsets, strict=True)
        x, y, z = (m._replace(stride=stride, offset=offset) for m, stride, offset in parts)
        multiply(Product(count, *shape, axes.depth[0].size, x, y, z), a, b, out)


def _apply(epilogue: Epilogue, dtype: DType, sums: Array, out: Array, columns: int) -> None:
    _module.launch(
        "apply_epilogue",
        *(sums, *epilogue, out, out.size, denominator(columns)),
        template=(dtype, out.dtype, index_dtype(out.size)),
        blocks=blocks_for(out.size, BLOCK * _PER_THREAD),
    )


def _gather(source: Array, offset: int, steps: Sequence[int], out: Array) -> None:
    if out.ndim > _MOST_AXES:
        for index in range(len(out)):
            _gather(source, offset + index * steps[0], steps[1:], out[index])
        return
    walk = [*zip(out.shape, steps, strict=True)][::-1] + [(1, 0)] * (_MOST_AXES - out.ndim)
    axes = tuple(_STRIDE(size=denominator(size), step=step) for size, step in walk)
    _module.launch(
        "gather",
        *(source, _SOURCE(offset=offset, rank=out.ndim, axes=axes), out, out.size),
        template=(source.dtype, out.dtype, index_dtype(source.size, out.size)),
        blocks=blocks_for(out.size),
    )


def _multiply_through_scratch(
    a: Array, b: Array, axes: Contraction, epilogue: Epilogue, out: Array
) -> None:
    """Round a 16-bit result only once, after its epilogue. Such a product has no batch."""
    rows, columns = axes.rows, axes.columns.size
    together = min(max(_MOST_SUMS // columns, 1), rows.size)
    sums = scratch(out, together * columns, arithmetic_dtype(out.dtype))
    for first in range(0, rows.size, together):
        count = min(together, rows.size - first)
        _multiply_batch(a, b, axes._replace(rows=rows._replace(size=count)), sums, first * rows.a)
        part = slice(first * columns, (first + count) * columns)
        residual = None if epilogue.residual is None else epilogue.residual.ravel()[part]
        _apply(epilogue._replace(residual=residual), b.dtype, sums, out.ravel()[part], columns)


class _Products(Products):
    def can_multiply(self, axes: Contraction) -> bool:
        return super().can_multiply(axes) and all(_operands(axes))

    def multiply(
        self, a: Array, b: Array, axes: Contraction, epilogue: Epilogue, out: Array
    ) -> None:
        a, b, dtype = _in_memory_order(a), _in_memory_order(b), b.dtype
        is_bare = epilogue.bias is None and epilogue.residual is None and not epilogue.activation
        if not axes.depth[0].size:
            _apply(epilogue, dtype, None, out, axes.columns.size)
        elif a.dtype != dtype:  # cuBLAS multiplies only operands of one dtype.
            wide, sums = scratch(b, b.size, a.dtype), scratch(out, out.size, a.dtype)
            _gather(b, 0, [1], wide)
            _multiply_batch(a, wide, axes, sums)
            _apply(NO_EPILOGUE, dtype, sums, out, axes.columns.size)
        elif is_bare:
            _multiply_batch(a, b, axes, out)
        elif out.dtype == arithmetic_dtype(dtype):
            _multiply_batch(a, b, axes, out)
            _apply(epilogue, dtype, out, out, axes.columns.size)
        else:
            _multiply_through_scratch(a, b, axes, epilogue, out)

    def gather(self, source: Array, steps: Sequence[int], out: Array) -> None:
        _gather(_in_memory_order(source), 0, steps, out)

    def sum_rows(self, terms: Array, out: Array) -> None:
        sum_into(terms, out.reshape(1, out.size))


def _transposed(*names: str) -> dict[str, object]:
    return {"strided": dict.fromkeys(names, lambda a: _in_memory_order(a).flags.c_contiguous)}


products = _Products()
products.bind(
    backend,
    matmul=_transposed("a", "b"),
    matmul_backward=_transposed("a", "b"),
    linear=_transposed("weight"),
    linear_backward=_transposed("weight"),
)
