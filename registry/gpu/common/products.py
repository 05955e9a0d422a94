"""Matrix products, each as one strided-batched call of cuBLAS that reads its operands in place."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array, address_of, array_module
from ...core.dtypes import DType, arithmetic_dtype
from ...lowering.common.placeholders import LibraryCall, Placeholder

LARGEST_SIZE = 2**31 - 1
"""The most that cuBLAS takes for a product's sizes and leading dimensions."""

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType_t
# A flag of cublasMath_t. Without it, the parts of a split sum may be added in 16 bits.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_AMPERE = 80  # The compute capability that brought bfloat16 and TF32.


class Matrices(NamedTuple):
    """Where a batch of matrices lies in a C-contiguous array, counted in elements.

    Attributes:
        leading: The step between rows or, if `transposed`, between columns.
        stride: The step between matrices. With 0, one operand serves the whole batch.
        offset: Where the first one starts.
        transposed: Whether it is a column whose elements are neighbours, and not a row.
    """

    leading: int
    stride: int = 0
    offset: int = 0
    transposed: bool = False

    def transpose(self) -> "Matrices":
        """Describe the transposes of the same matrices."""
        return self._replace(transposed=not self.transposed)


class Product(NamedTuple):
    """`batch` products of `(rows, depth)` by `(depth, columns)`. No size may be 0.

    Attributes:
        accumulates: Whether they are added to what `out` holds, which is otherwise not read.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    a: Matrices
    b: Matrices
    out: Matrices
    accumulates: bool = False


def multiply(product: Product, a: Array, b: Array, out: Array) -> None:
    """Compute a product into `out`, on the current device and in the current stream.

    `a` and `b` have one dtype. Sums run in its arithmetic dtype, and `out` may have either.
    """
    if isinstance(out, np.ndarray):
        _multiply_on_host(product, a, b, out)
    elif _data_type(a.dtype) == _DATA_TYPES["bfloat16"] and not _has_ampere():
        _multiply_widened(product, a, b, out)
    else:
        _multiply_on_card(product, a, b, out)


def _multiply_on_host(product: Product, a: Array, b: Array, out: Array) -> None:
    """Stand in for cuBLAS under the emulator."""
    batch, rows, columns, depth = product[:4]
    real = arithmetic_dtype(a.dtype)
    if b.dtype != a.dtype or out.dtype not in (a.dtype, real):
        raise TypeError(f"cuBLAS cannot multiply {a.dtype} by {b.dtype} into {out.dtype}")
    left = _view(a, product.a, batch, rows, depth).astype(real)
    right = _view(b, product.b, batch, depth, columns).astype(real)
    target = _view(out, product.out, batch, rows, columns)
    target[...] = left @ right + target.astype(real) if product.accumulates else left @ right


def _view(array: Array, matrices: Matrices, batch: int, rows: int, columns: int) -> Array:
    """Return the matrices as a view, or raise ValueError where cuBLAS would fail or stray."""
    if matrices.transposed:
        return _view(array, matrices.transpose(), batch, columns, rows).swapaxes(1, 2)
    leading, stride, offset, _ = matrices
    end = offset + (batch - 1) * stride + (rows - 1) * leading + columns
    sizes_fit = all(0 < size <= LARGEST_SIZE for size in (batch, rows, columns, leading))
    is_inside = min(offset, stride) >= 0 and end <= array.size
    if not (array.flags.c_contiguous and sizes_fit and columns <= leading and is_inside):
        raise ValueError(
            f"{batch} matrices of {rows} x {columns} at {matrices} do not lie in a C-contiguous "
            f"array of {array.size} elements"
        )
    steps = [step * array.itemsize for step in (stride, leading, 1)]
    return np.lib.stride_tricks.as_strided(array.ravel()[offset:], (batch, rows, columns), steps)


def _multiply_widened(product: Product, a: Array, b: Array, out: Array) -> None:
    """Multiply copies in float32, which holds every bfloat16 exactly."""
    wide = out.astype(np.float32, copy=False)
    _multiply_on_card(product, a.astype(np.float32), b.astype(np.float32), wide)
    if wide is not out:
        out[...] = wide


def _multiply_on_card(product: Product, a: Array, b: Array, out: Array) -> None:
    prepare = functools.partial(_cublas_call, product, a.dtype, out.dtype)
    if isinstance(out, Placeholder):
        out.trace.steps.append(LibraryCall(prepare, [a.address, b.address, out.address]))
    else:
        prepare()(address_of(a), address_of(b), address_of(out))


def _cublas_call(product: Product, dtype: DType, out_dtype: DType) -> Callable[..., None]:
    """Return what computes a product on the current card, given its three arrays' addresses."""
    batch, rows, columns, depth, left, right, result, accumulates = product
    if swapped := not result.transposed:  # cuBLAS writes columns, so ask it for the transpose.
        rows, columns, left, right = columns, rows, right.transpose(), left.transpose()
    cuda = array_module("cuda").cuda
    cublas, (one, zero) = cuda.cublas, map(address_of, _one_and_zero(dtype))
    flags = [cublas.CUBLAS_OP_N if m.transposed else cublas.CUBLAS_OP_T for m in (left, right)]
    kind, out_kind, compute = _data_type(dtype), _data_type(out_dtype), _compute_type(dtype)

    def call(a: int, b: int, out: int) -> None:
        a, b = (b, a) if swapped else (a, b)
        handle = cuda.get_cublas_handle()
        mode = cublas.getMathMode(handle)
        cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        try:
            cublas.gemmStridedBatchedEx(
                *(handle, *flags, rows, columns, depth, one),
                *(a + left.offset * dtype.itemsize, kind, left.leading, left.stride),
                *(b + right.offset * dtype.itemsize, kind, right.leading, right.stride),
                one if accumulates else zero,
                *(out + result.offset * out_dtype.itemsize, out_kind),
                *(result.leading, result.stride, batch, compute, cublas.CUBLAS_GEMM_DEFAULT),
            )
        finally:
            cublas.setMathMode(handle, mode)

    return call


def _compute_type(dtype: DType) -> Any:
    cublas = array_module("cuda").cuda.cublas
    if dtype == np.float64:
        return cublas.CUBLAS_COMPUTE_64F
    if dtype == np.float32 and _wants_tf32() and _has_ampere():
        return cublas.CUBLAS_COMPUTE_32F_FAST_TF32
    return cublas.CUBLAS_COMPUTE_32F


def _has_ampere() -> bool:
    return int(array_module("cuda").cuda.Device().compute_capability) >= _AMPERE


@functools.cache  # CuPy too reads it once.
def _wants_tf32() -> bool:
    return int(os.environ.get("CUPY_TF32") or 0) > 0


@functools.cache  # Working out a dtype's name takes microseconds.
def _data_type(dtype: DType) -> int:
    return _DATA_TYPES[dtype.name]


@functools.cache
def _one_and_zero(dtype: DType) -> tuple[Array, Array]:
    """Return the factors that cuBLAS reads from the host's memory."""
    return np.ones(1, arithmetic_dtype(dtype)), np.zeros(1, arithmetic_dtype(dtype))
