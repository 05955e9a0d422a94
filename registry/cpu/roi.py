"""The CPU's primitives for the region ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..lowering.roi import Regions, Roi
from .builds import backend, kernels
from .threads import threads_for


class _Level(NamedTuple):
    """The boxes that a map serves, and whether the other rows of the result are still unwritten."""

    chosen: Array
    fresh: bool


def _run(x: Array, y: Array, dx: Array, regions: Regions) -> None:
    """Fill `y`; or, given `dx`, fill that with the gradient, taking `y` for the result's."""
    chosen, fresh = regions.level or (None, True)
    kernels[y.dtype].roi(
        x=x,
        y=y,
        dx=dx,
        boxes=regions.boxes.astype(np.float64),
        scales=regions.scales,
        x_first=regions.x_first,
        batch_indices=regions.batch_indices,
        chosen=chosen,
        box_count=len(regions.boxes if chosen is None else chosen),
        ratios=regions.ratios,
        adjusted=regions.adjusted,
        maximum=regions.fill is not None,
        fill=0.0 if regions.fill is None else regions.fill,
        channels_last=regions.channels_last,
        fresh=fresh,
        threads=threads_for(4 * y.size + (0 if dx is None else dx.size)),
    )


def _run_on_volumes(x: Array, y: Array, dx: Array, regions: Regions) -> None:
    """Like `_run`."""
    corners = regions.boxes.astype(np.float64).reshape(-1, 2, 3)
    kernels[y.dtype].roi_align_volumes(
        x=x,
        y=y,
        dx=dx,
        boxes=np.multiply(corners[..., :: -1 if regions.x_first else 1], regions.scales, order="C"),
        batch_indices=regions.batch_indices,
        ratios=regions.ratios,
        aligned=regions.adjusted,
        maximum=regions.fill is not None,
        fill=0.0 if regions.fill is None else regions.fill,
        channels_last=regions.channels_last,
        threads=threads_for(8 * y.size + (0 if dx is None else dx.size)),
    )


def _rotated(regions: Regions, work: int) -> dict[str, Any]:
    """Return the arguments that both passes of rotated align take."""
    return {
        "boxes": regions.boxes.astype(np.float64),
        "scale": regions.scales[0],
        "batch_indices": regions.batch_indices,
        "ratios": regions.ratios,
        "channels_last": regions.channels_last,
        "threads": threads_for(work),
    }


class _Roi(Roi):
    def pool(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        for x, regions in zip(maps, levels, strict=True):
            _run(x, y, None, regions)

    def pool_backward(
        self,
        dy: Array,
        maps: Sequence[Array],
        gradients: Sequence[Array],
        levels: Sequence[Regions],
    ) -> None:
        for x, dx, regions in zip(maps, gradients, levels, strict=True):
            _run(None if regions.fill is None else x, dy, dx, regions)

    def align_volumes(self, x: Array, y: Array, regions: Regions) -> None:
        _run_on_volumes(x, y, None, regions)

    def align_volumes_backward(self, dy: Array, x: Array, dx: Array, regions: Regions) -> None:
        _run_on_volumes(None if regions.fill is None else x, dy, dx, regions)

    def align_rotated(self, x: Array, y: Array, regions: Regions) -> None:
        kernels[y.dtype].roi_align_rotated(x=x, y=y, **_rotated(regions, 4 * y.size))

    def align_rotated_backward(self, dy: Array, dx: Array, regions: Regions) -> None:
        arguments = _rotated(regions, 4 * dy.size + dx.size)
        kernels[dy.dtype].roi_align_rotated_backward(dy=dy, dx=dx, **arguments)

    def assign_levels(self, boxes: Array, area_limits: list[float]) -> list[_Level]:
        corners = boxes.astype(np.float64).reshape(-1, 4).T
        with np.errstate(all="ignore"):
            areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
        numbers = np.searchsorted(area_limits, areas, side="right")
        return [_Level(np.flatnonzero(numbers == n), n == 0) for n in range(len(area_limits) + 1)]


_Roi().bind(backend)
