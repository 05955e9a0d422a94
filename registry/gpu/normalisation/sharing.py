"""How threads share out a group or batch normalisation, as cuda/normalisation/sharing.cuh has it.

It is cached, since a batch normalisation's options can vary, and its calls are not replayed.
"""

import functools
import itertools
from typing import Any, NamedTuple

from ...lowering.common.declarations import Struct
from ...lowering.normalisation import KINDS, ROWS, Norm
from ..common.division import denominator
from ..common.launching import BLOCK, SECTOR, WARP, blocks_for, power_of_two_from
from ..common.reduce import SHORT, Tiling, lines_of
from ..module import Value, packed

_AXIS = Struct("normalisation/sharing.cuh", "Axis")
_SHARING = Struct("normalisation/sharing.cuh", "Sharing")
_LARGEST_GROUP = 2**15  # Elements. One block would take too long over more,
_MANY_CHANNELS = 256  # unless there are this many blocks to fill the card with.
_PER_THREAD = 64  # Values. They pay for a thread's part in the sums, and take more room than those.
_MOST_PARTS = 1024


class Grid(NamedTuple):
    """A launch's size, and the struct that tells its threads what is theirs."""

    blocks: int
    threads: int
    struct: Value


def fits_a_block(norm: Norm) -> bool:
    """Tell whether a block should own a group. An image's bits follow, so its batch has no say."""
    size = norm.values * norm.group_size
    # To read a sector here and there is slow, but for a small group two more launches are slower.
    least_channels = SECTOR if size <= BLOCK * _PER_THREAD else WARP
    is_coalesced = norm.pixels >= SECTOR or norm.group_size >= least_channels
    fills_the_card = norm.kind != KINDS["GROUPS"] and norm.channels >= _MANY_CHANNELS
    return bool(is_coalesced and (size <= _LARGEST_GROUP or fills_the_card))


@functools.lru_cache(maxsize=256)
def whole_groups(norm: Norm, tiling: Tiling) -> Grid:
    """Give each group a block."""
    across = _across(norm, norm.group_size)
    threads = _whole_warps(blocks_for(norm.values * norm.group_size, _PER_THREAD))
    # Channels take turns before a team gets so narrow that its loads would not coalesce.
    widest = max(threads // power_of_two_from(norm.group_size), WARP // across)
    along = min(power_of_two_from(blocks_for(norm.values, tiling.size)), widest)
    lines = lines_of((norm.group_size, norm.values, 1), across, along, threads)
    return Grid(_groups(norm), threads, _sharing(norm, tiling, lines, along))


@functools.lru_cache(maxsize=256)
def in_parts(norm: Norm, tiling: Tiling) -> tuple[Grid, int]:
    """Give each part of each channel a team. Also return how many parts a channel has."""
    across = _across(norm, norm.channels)
    threads = blocks_for(norm.values, _PER_THREAD)
    along = min(power_of_two_from(threads), BLOCK // across)
    parts = min(blocks_for(threads, along), _MOST_PARTS)
    lines = lines_of((parts * norm.images * norm.channels, norm.values, 1), across, along, BLOCK)
    return Grid(lines.groups, BLOCK, _sharing(norm, tiling, lines, parts * along)), parts


@functools.lru_cache(maxsize=256)
def settling(norm: Norm, parts: int) -> Grid:
    """Give each group a block, and each of its sums a team that adds it over the parts."""
    entries = ROWS * norm.group_size
    along = power_of_two_from(min(blocks_for(parts, SHORT.size), WARP))
    threads = WARP if parts == 1 else _whole_warps(entries * along)
    return Grid(_groups(norm), threads, packed(lines_of((entries, parts, 1), 1, along, threads)))


def _groups(norm: Norm) -> int:
    return int(norm.images * norm.channels // norm.group_size)


def _whole_warps(threads: int) -> int:
    """Return the size of a block for about this many threads."""
    return min(max(power_of_two_from(threads), WARP), BLOCK)


def _across(norm: Norm, channels: int) -> int:
    """Return how many of `channels` neighbours have their teams interleaved."""
    return 1 if norm.pixels >= SECTOR else power_of_two_from(min(channels, WARP))


def _axis(size: int, stride: int, lanes: int) -> Any:
    rounds, left_over = divmod(size, lanes)
    return _AXIS(lanes=denominator(lanes), rounds=rounds, left_over=left_over, stride=stride)


def _sharing(norm: Norm, tiling: Tiling, lines: Any, threads: int) -> Value:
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
    sharing = _SHARING(
        lines=lines, within_runs=within, between_runs=between, runs_along_rows=along_rows
    )
    return packed(sharing)
