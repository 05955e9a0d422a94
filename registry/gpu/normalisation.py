"""The GPU's primitives for normalisation."""

import functools
import itertools
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.normalisation import KINDS, ROWS, Norm, Normalisation
from .common.division import denominator
from .common.launching import BLOCK, WARP, backend, blocks_for, power_of_two_from
from .common.reduce import SECTOR, SHORT, Tiling, launch_lines, lines_of, long_tiling
from .common.vectors import vector_width
from .module import CudaModule

_module = CudaModule(SOURCES / "normalisation/group_batch.cu")
_lrn = CudaModule(SOURCES / "normalisation/lrn.cu")
_AXIS = Struct("normalisation/group_batch.cu", "Axis")
_SHARING = Struct("normalisation/group_batch.cu", "Sharing")
_LRN_WINDOW = Struct("normalisation/lrn.cu", "LrnWindow")
_NARROW_FIELDS = ("before", "after", "k", "alpha", "beta", "widest", "pull")
_NARROW_WINDOW = np.dtype("i4, i4, f4, f4, f4, f4, f4")
_MOST_COLUMNS = 2**19  # Tables of at most 32 MB.
_LARGEST_GROUP = 2**15  # Elements. One block would take too long over more,
_MANY_CHANNELS = 256  # unless there are this many blocks to fill the card with.
_PER_THREAD = 64  # Values. They pay for a thread's part in the sums, and take more room than those.
_MOST_PARTS = 1024
_REACH, _STRIP = 2, 8  # As in lrn.cu.


def _fits_a_block(norm: Norm) -> bool:
    """Tell whether a block should own a group. An image's bits follow, so its batch has no say."""
    size = norm.values * norm.group_size
    # To read a sector here and there is slow, but for a small group two more launches are slower.
    least_channels = SECTOR if size <= BLOCK * _PER_THREAD else WARP
    is_coalesced = norm.pixels >= SECTOR or norm.group_size >= least_channels
    fills_the_card = norm.kind != KINDS["GROUPS"] and norm.channels >= _MANY_CHANNELS
    return bool(is_coalesced and (size <= _LARGEST_GROUP or fills_the_card))


def _across(norm: Norm, channels: int) -> int:
    """Return how many of `channels` neighbours have their teams interleaved."""
    return 1 if norm.pixels >= SECTOR else power_of_two_from(min(channels, WARP))


def _axis(size: int, stride: int, lanes: int) -> Any:
    rounds, left_over = divmod(size, lanes)
    return _AXIS(lanes=denominator(lanes), rounds=rounds, left_over=left_over, stride=stride)


def _sharing(norm: Norm, tiling: Tiling, lines: Any, threads: int) -> Any:
    """Lay `threads` over a channel's values, in the way that gives each the fewest tiles."""
    rows, columns = norm.values // norm.pixels, norm.pixels // tiling.vector
    widest = min(columns, threads)
    widths = [widest, *(w for w in (WARP << n for n in reversed(range(16))) if w < widest)]

    def tiles(way: tuple[int, bool]) -> int:
        width, along_rows = way
        turns = blocks_for(columns, width), blocks_for(rows, threads // width)
        within, between = turns if along_rows else turns[::-1]
        return between * blocks_for(within * tiling.vector, tiling.size)

    width, along_rows = min(itertools.product(widths, (True, False)), key=tiles)
    axes = (
        _axis(columns, tiling.vector, width),
        _axis(rows, norm.channels * norm.pixels, threads // width),
    )
    within, between = axes if along_rows else axes[::-1]
    return _SHARING(
        lines=lines, within_runs=within, between_runs=between, runs_along_rows=along_rows
    )


def _tables(norm: Norm, x: Array, parts: int) -> tuple[Array, Array]:
    """Allocate a table of sums for each part, and one of coefficients."""
    size = norm.images * ROWS * norm.channels
    return scratch(x, parts * size, np.float64), scratch(x, size, arithmetic_dtype(x.dtype))


def _by_groups(norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> Array:
    """Take all three steps in one kernel, and return the sums."""
    x, dy, *_ = inputs
    tiling, across = long_tiling(norm.pixels, (x, dy, outputs[0])), _across(norm, norm.group_size)
    threads = _whole_warps(blocks_for(norm.values * norm.group_size, _PER_THREAD))
    # Channels take turns before a team gets so narrow that its loads would not coalesce.
    widest = max(threads // power_of_two_from(norm.group_size), WARP // across)
    along = min(power_of_two_from(blocks_for(norm.values, tiling.size)), widest)
    lines = lines_of((norm.group_size, norm.values, 1), across, along, threads)
    tables = _tables(norm, x, parts=1)
    _module.launch(
        "normalise_groups",
        *(*inputs, *tables, *outputs, norm, _sharing(norm, tiling, lines, along)),
        template=(x.dtype, tiling.number, dy is not None),
        blocks=norm.images * norm.channels // norm.group_size,
        threads=threads,
    )
    return tables[0]


def _by_parts(norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> Array:
    """Take each step in a kernel of its own, and return the sums."""
    (x, dy, *_), (out, *gradients) = inputs, outputs
    tiling, across = long_tiling(norm.pixels, (x, dy, out)), _across(norm, norm.channels)
    threads = blocks_for(norm.values, _PER_THREAD)
    along = min(power_of_two_from(threads), BLOCK // across)
    parts = min(blocks_for(threads, along), _MOST_PARTS)
    lines = lines_of((parts * norm.images * norm.channels, norm.values, 1), across, along, BLOCK)
    sharing = _sharing(norm, tiling, lines, parts * along)
    each_part = functools.partial(
        _module.launch, template=(x.dtype, tiling.number, dy is not None), blocks=lines.groups
    )
    needs_sums = dy is not None or norm.kind != KINDS["RUNNING"]
    sums, coefficients = _tables(norm, x, parts if needs_sums else 1)
    if needs_sums:
        each_part("sum_parts", x, dy, sums, norm, sharing)
    _settle(norm, parts if needs_sums else 0, *inputs, sums, coefficients, *gradients)
    if out is not None:
        each_part("rescale_parts", x, dy, sums, coefficients, out, norm, sharing)
    return sums


def _whole_warps(threads: int) -> int:
    """Return the size of a block for about this many threads."""
    return min(max(power_of_two_from(threads), WARP), BLOCK)


def _settle(norm: Norm, parts: int, *arrays: Array) -> None:
    entries = ROWS * norm.group_size
    along = power_of_two_from(min(blocks_for(parts, SHORT.size), WARP))
    threads = WARP if parts == 1 else _whole_warps(entries * along)
    _module.launch(
        "settle_groups",
        *(*arrays, norm, lines_of((entries, parts, 1), 1, along, threads)),
        template=(arrays[0].dtype,),
        blocks=norm.images * norm.channels // norm.group_size,
        threads=threads,
    )


def _narrow_lrn(x: Array, dy: Array, out: Array, window: Any) -> None:
    strips = x.size // window.channels * blocks_for(window.channels, _STRIP)
    width = vector_width(window.channels, x, dy, out) if window.pixels == 1 else 1
    launch = functools.partial(_lrn.launch, template=(x.dtype, width), blocks=blocks_for(strips))
    with np.errstate(over="ignore"):
        narrow = np.array(tuple(getattr(window, name) for name in _NARROW_FIELDS), _NARROW_WINDOW)
    windows = window, narrow.view(f"V{narrow.nbytes}")[()]
    if dy is None:
        launch("narrow_lrn", x, out, *windows, strips)
    else:
        launch("narrow_lrn_backward", x, dy, out, *windows, strips)


def _any_lrn(x: Array, dy: Array, out: Array, window: Any) -> None:
    shares = None if dy is None else scratch(x, x.size, np.float64)
    launch = functools.partial(_lrn.launch, template=(x.dtype,), blocks=blocks_for(x.size))
    launch("lrn", x, dy, out, shares, window, x.size)
    if dy is not None:
        launch("lrn_backward", x, dy, shares, out, window, x.size)


class _Normalisation(Normalisation):
    def normalise(
        self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
    ) -> None:
        steps = _by_groups if _fits_a_block(norm) else _by_parts
        out, *gradients = outputs
        if (norm.images == 1 and carried is None) or all(g is None for g in gradients):
            steps(norm, inputs, outputs)
            return
        sums = steps(norm, inputs, (out, None, None))
        launch_lines(
            _module,
            "sum_images",
            *(sums, carried, *gradients, norm.channels),
            dtype=inputs[0].dtype,
            shape=(1, norm.images, ROWS * norm.channels),
        )

    def lrn(self, x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
        window = _LRN_WINDOW(**lrn, pull=2 * lrn["alpha"] * lrn["beta"])
        is_narrow = x.itemsize < 8 and max(window.before, window.after) <= _REACH
        (_narrow_lrn if is_narrow else _any_lrn)(x, dy, out, window)


_Normalisation(_MOST_COLUMNS).bind(backend)
