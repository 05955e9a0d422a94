"""The GPU's primitives for attention: cuBLAS's products, on bounded chunks of rows of scores.

Every array is seen with the axes `(*batch, G, H / G, rows, columns)`. A chunk is some heads of `k`
with all their queries or, if one is too large, some of its queries.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..core.errors import Decline
from ..lowering.attention import Attention
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from .common.conversion import convert, filling, widened
from .common.launching import BLOCK, WARP, backend, float_number, power_of_two_from
from .common.products import Matrices, Product, multiply
from .common.sums import sum_into
from .module import CudaModule

Box: TypeAlias = tuple[range, ...]
"""A range of each leading axis, which together select one stretch of a C-contiguous array."""

_module = CudaModule(SOURCES / "attention.cu")
_CHUNK = Struct("attention.cu", "Chunk")
_MOST_RUNS = 8  # As in attention.cu.
_CHUNK_BYTES = 40 << 20  # Of the 64 MB, this leaves room for one long head's widened k and v.
_KEYS_PER_THREAD = 8


def _boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Cut an array's leading axes into boxes of at most `most` positions, or of one."""
    lengths = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return itertools.product(
        *(
            [range(size)[start : start + length] for start in range(0, size, length)]
            for size, length in zip(shape, lengths, strict=True)
        )
    )


def _part(array: Array, box: Box) -> Array:
    """View what a box selects of an optional array, which may be broadcast along any axis."""
    if array is None:
        return None
    start, shape = 0, list(array.shape)
    for axis, span in enumerate(box):
        if shape[axis] > 1:
            start += span.start * math.prod(array.shape[axis + 1 :])
            shape[axis] = len(span)
    return array.ravel()[start : start + math.prod(shape)].reshape(shape)


def _grouped(arrays: Sequence[Array], k: Array) -> list[Array]:
    """Give each optional array all the axes, with its heads split among those of `k`."""

    def split(array: Array) -> Array:
        *batch, heads, rows, columns = (1,) * (k.ndim - array.ndim) + array.shape
        groups = min(heads, k.shape[-3])
        return array.reshape(*batch, groups, heads // groups, rows, columns)

    return [None if array is None else split(array) for array in arrays]


def _chunking(q: Array, v: Array, copies: int, spare: int = 0) -> tuple[Iterator[Box], int]:
    """Return the boxes of heads of `k`, and a chunk's most rows.

    A row has `copies` of its scores, and `spare` more reals.
    """
    real, keys = arithmetic_dtype(q.dtype), v.shape[-2]
    widening = 0 if q.dtype == real else 2 * (q.shape[-1] + v.shape[-1])
    room, row = _CHUNK_BYTES // real.itemsize, copies * keys + spare + widening
    head = math.prod(q.shape[-3:-1]) * row + keys * widening
    return _boxes(q.shape[:-3], room // head), room // row


def _product(
    a: Array, b: Array, out: Array, *, transposes: str = "", accumulates: bool = False
) -> None:
    """Multiply for each head of `k`. `transposes` names an operand to transpose."""

    def matrices(array: Array, transposed: bool = False) -> Matrices:
        return Matrices(array.shape[-1], math.prod(array.shape[-3:]), transposed=transposed)

    depth = math.prod(a.shape[-3:-1]) if transposes == "a" else a.shape[-1]
    sizes = math.prod(out.shape[:-3]), math.prod(out.shape[-3:-1]), out.shape[-1], depth
    operands = matrices(a, transposes == "a"), matrices(b, transposes == "b"), matrices(out)
    multiply(Product(*sizes, *operands, accumulates), a, b, out)


def _scores(rows: Array, keys: Array) -> Array:
    """Return the product of each row with each key."""
    products = scratch(rows, (*rows.shape[:-1], keys.shape[-2]), rows.dtype)
    _product(rows, keys, products, transposes="b")
    return products


def _runs(scores: Array, mask: Array) -> list[tuple[int, int]]:
    """List the runs of axes that lead from a row of scores to its row of the mask."""
    axes = [pair for pair in zip(scores.shape[:-1], mask.shape, strict=False) if pair[0] > 1]
    runs, step = [], mask.shape[-1]
    for kept, run in itertools.groupby(reversed(axes), lambda pair: pair[1] > 1):
        size = math.prod(size for size, _ in run)
        runs.append((size, step if kept else 0))
        step *= size if kept else 1
    if len(runs) > _MOST_RUNS:
        raise Decline("the mask broadcasts along too many separate axes: merge the batch's")
    return runs


def _launch(kernel: str, scores: Array, mask: Array, *rest: Array, **settings: Any) -> None:
    keys, runs = scores.shape[-1], [] if mask is None else _runs(scores, mask)
    is_floating = mask is not None and mask.dtype != bool
    chunk = _CHUNK(
        rows=scores.size // keys,
        keys=keys,
        queries=scores.shape[-2],
        mask_is_boolean=not is_floating,
        mask_type=float_number(mask.dtype) if is_floating else 0,
        key_step=mask is not None and mask.shape[-1] > 1,
        run_count=len(runs),
        runs=(*runs, *[(1, 0)] * (_MOST_RUNS - len(runs))),
        **settings,
    )
    threads = min(max(power_of_two_from(keys // _KEYS_PER_THREAD), WARP), BLOCK)
    _module.launch(
        kernel,
        *(scores, mask, *rest, chunk),
        template=(scores.dtype,),
        blocks=chunk.rows,
        threads=threads,
    )


def _first_reach(q: Array, k: Array, causal: bool) -> int:
    """Count the keys that the first query sees. Each later one sees one more."""
    return int(k.shape[-2] - q.shape[-2] + 1 if causal else k.shape[-2])


def _attend_rows(k: Array, v: Array, q: Array, mask: Array, y: Array, **settings: Any) -> None:
    p = _scores(widened(q), k)
    _launch("normalise", p, mask, **settings)
    with filling(y, p.dtype) as sums:
        _product(p, v, sums)


def _differentiate_rows(
    shared: Sequence[Array], own: Sequence[Array], is_first: bool, **settings: Any
) -> None:
    """Write a chunk's dq, and add to the other gradients. The first chunk replaces dk and dv."""
    (k, v, dk, dv), (q, dy, mask, dq, dmask) = shared, own
    q, dy = widened(q), widened(dy)
    p, dp = _scores(q, k), _scores(dy, v)
    dscores = None if dmask is None else scratch(p, p.shape, p.dtype)
    # The products must not meet a NaN in the q or dy of a query that sees nothing.
    hides = mask is not None or settings["first_reach"] <= 0
    seeing_q, seeing_dy = (scratch(p, a.shape, p.dtype) if hides else None for a in (q, dy))
    copied = q, seeing_q, q.shape[-1], dy, seeing_dy, dy.shape[-1]
    _launch("differentiate", p, mask, dp, dscores, *copied, **settings)
    if hides:
        q, dy = seeing_q, seeing_dy
    if dv is not None:
        _product(p, dy, dv, transposes="a", accumulates=not is_first)
    if dk is not None:
        _product(dp, q, dk, transposes="a", accumulates=not is_first)
    if dq is not None:
        with filling(dq, p.dtype) as sums:
            _product(dp, k, sums)
    if dmask is not None and dmask.size < p.size:
        summed = p.ravel()[: dmask.size].reshape(dmask.shape)  # The probabilities are done with.
        sum_into(dscores, summed)
        convert(summed, dmask, adds=True)
    elif dmask is not None:
        convert(dscores, dmask, adds=True)


class _Attention(Attention):
    def attend(
        self, q: Array, k: Array, v: Array, mask: Array, y: Array, scale: float, causal: bool
    ) -> None:
        q, k, v, mask, y = _grouped((q, k, v, mask, y), k)
        reach, (boxes, most_rows) = _first_reach(q, k, causal), _chunking(q, v, copies=1)

        def attend_heads(k: Array, v: Array, *own: Array) -> None:
            for rows in _boxes(own[0].shape[:-1], most_rows):
                parts = (_part(array, rows) for array in own)
                _attend_rows(k, v, *parts, scale=scale, first_reach=reach + rows[-1].start)

        for heads in boxes:
            shared = (widened(_part(array, heads)) for array in (k, v))
            attend_heads(*shared, *(_part(array, heads) for array in (q, mask, y)))

    def attend_backward(
        self, dy: Array, arrays: tuple[Array, ...], out: Any, scale: float, causal: bool
    ) -> None:
        dy, q, k, v, mask, dq, dk, dv, dmask = _grouped((dy, *arrays, *out), arrays[1])
        reach, real = _first_reach(q, k, causal), arithmetic_dtype(q.dtype)
        copied = q.shape[-1] + v.shape[-1] if mask is not None or reach <= 0 else 0
        boxes, most_rows = _chunking(q, v, copies=2 if dmask is None else 3, spare=copied)

        def differentiate_heads(k: Array, v: Array, dk: Array, dv: Array, *own: Array) -> None:
            with filling(dk, real) as dk_sums, filling(dv, real) as dv_sums:
                shared = widened(k), widened(v), dk_sums, dv_sums
                for number, rows in enumerate(_boxes(own[0].shape[:-1], most_rows)):
                    parts = [_part(array, rows) for array in own]
                    _differentiate_rows(
                        shared, parts, number == 0, scale=scale, first_reach=reach + rows[-1].start
                    )

        with filling(dmask, real) as dmask_sums:
            if dmask_sums is not None:
                dmask_sums.fill(0)
            for heads in boxes:
                every = k, v, dk, dv, q, dy, mask, dq, dmask_sums
                differentiate_heads(*(_part(array, heads) for array in every))


_Attention().bind(backend)
