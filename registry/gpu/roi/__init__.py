"""The GPU's primitives for the region ops."""

import itertools
import math
from collections.abc import Sequence

from ...core.arrays import Array
from ...lowering.roi import Regions, Roi
from ..common.launching import backend
from . import rotated, upright, volumes
from .work import MOST_LEVELS


def _launches(levels: Sequence[Regions]) -> list[slice]:
    return [slice(first, first + MOST_LEVELS) for first in range(0, len(levels), MOST_LEVELS)]


class _Roi(Roi):
    def pool(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        for some in _launches(levels):
            upright.pool(maps[some], y, levels[some])

    def pool_backward(
        self,
        dy: Array,
        maps: Sequence[Array],
        gradients: Sequence[Array],
        levels: Sequence[Regions],
    ) -> None:
        for some in _launches(levels):
            upright.pool_backward(dy, maps[some], gradients[some], levels[some])

    def align_volumes(self, x: Array, y: Array, regions: Regions) -> None:
        volumes.align(x, y, regions)

    def align_volumes_backward(self, dy: Array, x: Array, dx: Array, regions: Regions) -> None:
        volumes.align_backward(dy, x, dx, regions)

    def align_rotated(self, x: Array, y: Array, regions: Regions) -> None:
        rotated.align(x, y, regions)

    def align_rotated_backward(self, dy: Array, dx: Array, regions: Regions) -> None:
        rotated.align_backward(dy, dx, regions)

    def assign_levels(self, boxes: Array, area_limits: list[float]) -> list[tuple[float, float]]:
        # Kernels find each box's level from these ranges of area, so the host never waits.
        return list(itertools.pairwise([-math.inf, *area_limits, math.inf]))


_Roi().bind(backend)
