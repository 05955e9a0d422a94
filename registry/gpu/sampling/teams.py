"""The teams of cuda/sampling/teams.cuh, which share out the channels of each point."""

from typing import Any

from ...lowering.common.declarations import Struct
from ..common.division import denominator
from ..common.launching import BLOCK, SECTOR, WARP, blocks_for, power_of_two_from
from ..common.vectors import VECTOR

_TEAMS = Struct("sampling/teams.cuh", "Teams")
_QUADS_EACH = 8  # Enough to pay for a member's geometry.
_ENOUGH_THREADS = 256 * BLOCK  # With fewer, most of a card is idle, and geometry costs nothing.


def teams_for(points: int, channels: int, channels_last: bool, *, sums: bool) -> tuple[Any, int]:
    """Return the struct for a kernel, and its blocks. If it `sums`, a team lies within a warp."""
    quads = blocks_for(channels, VECTOR)
    size = blocks_for(quads, _QUADS_EACH)
    # What neighbouring threads read must fill a sector: a point's channels, or neighbouring points.
    if channels_last:
        size = max(size, SECTOR // VECTOR)
    elif sums:
        size = min(size, WARP // SECTOR)
    size = min(max(size, _ENOUGH_THREADS // points), quads)
    return _teams(points, channels, _within_warp(size) if sums else size, channels_last or sums)


def widest_teams(points: int, channels: int) -> tuple[Any, int]:
    """Likewise, for teams within a warp whose members share their geometry."""
    return _teams(points, channels, _within_warp(blocks_for(channels, VECTOR)), adjacent=True)


def _within_warp(size: int) -> int:
    return min(power_of_two_from(size), WARP)


def _teams(points: int, channels: int, size: int, adjacent: bool) -> tuple[Any, int]:
    teams = _TEAMS(
        channels=channels, adjacent=adjacent, points=denominator(points), size=denominator(size)
    )
    return teams, blocks_for(points * size)
