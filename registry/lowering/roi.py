"""The region ops. Each level of a pyramid serves some of the boxes, and a single map all."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.backend import Kernel
from ..core.definition import Arguments
from .common.binding import Lowering, serves

_NUDGE = 1e-6  # Puts a box of exactly the canonical size on the canonical level.

# For each op, whether it interpolates, and whether it takes a maximum.
_METHODS = {
    "roi_max_align": (True, True),
    "roi_average_align": (True, False),
    "roi_max_pool": (False, True),
    "roi_average_pool": (False, False),
}


class Regions(NamedTuple):
    """Boxes, and how to pool them from one map.

    Attributes:
        boxes: `(K, 4)`, `(K, 6)` in a volume or `(K, 5)` if rotated, of any floating-point dtype.
        batch_indices: Each box's image, or None if there is only one.
        level: What `assign_levels` gave for this map, or None if it serves every box.
        scales: Multiply the boxes, along each of the map's axes.
        x_first: Whether a box is "xyxy".
        ratios: Align's samples per bin on each axis, 0 for adaptive. None for pool.
        adjusted: Align's `aligned`, or pool's `inclusive`.
        fill: A maximum's result for an empty bin. None for an average.
        channels_last: Whether the channel axis is the last one.
    """

    boxes: Array
    batch_indices: Array
    level: Any
    scales: tuple[float, ...]
    x_first: bool
    ratios: tuple[int, ...] | None
    adjusted: bool
    fill: float | None
    channels_last: bool


class Roi(Lowering):
    """The family's kernels."""

    @abstractmethod
    def pool(self, maps: Sequence[Array], y: Array, levels: Sequence[Regions]) -> None:
        """Fill `y`. `levels` has each map's regions, which differ only in `level` and `scales`."""

    @abstractmethod
    def pool_backward(
        self,
        dy: Array,
        maps: Sequence[Array],
        gradients: Sequence[Array],
        levels: Sequence[Regions],
    ) -> None:
        """Fill each map's gradient. `dy` is not empty, and only a maximum may read the maps."""

    @abstractmethod
    def align_volumes(self, x: Array, y: Array, regions: Regions) -> None:
        """Fill `y`, which is not empty."""

    @abstractmethod
    def align_volumes_backward(self, dy: Array, x: Array, dx: Array, regions: Regions) -> None:
        """Fill `dx`. Neither it nor `dy` is empty, and only a maximum may read `x`."""

    @abstractmethod
    def align_rotated(self, x: Array, y: Array, regions: Regions) -> None:
        """Fill `y`. Neither array is empty."""

    @abstractmethod
    def align_rotated_backward(self, dy: Array, dx: Array, regions: Regions) -> None:
        """Fill `dx`. Neither array is empty."""

    @abstractmethod
    def assign_levels(self, boxes: Array, area_limits: list[float]) -> Sequence[Any]:
        """Return, for each level, whatever tells `pool` which boxes it serves.

        `area_limits` has the areas at which each level after the first takes over.
        """

    def kernels(self) -> Iterator[tuple[str, Kernel]]:
        """Yield each op's name with its kernel."""
        yield from super().kernels()
        for op, method in _METHODS.items():
            yield from zip((op, f"{op}_backward"), self._kernels_for(*method), strict=True)

    def _kernels_for(self, interpolates: bool, maximum: bool) -> tuple[Kernel, Kernel]:
        def describe(boxes: Array, images: Array, options: Arguments) -> Regions:
            fill = options["fill"] if maximum else None
            scale = options["spatial_scale"]
            return _regions(boxes, images, None, scale, interpolates, fill, options)

        def forward(x: Array, boxes: Array, images: Array, *, out: Array, **options: Any) -> None:
            if out.size and x.ndim == 5:
                self.align_volumes(x, out, describe(boxes, images, options))
            elif out.size:
                self.pool([x], out, [describe(boxes, images, options)])

        def backward(
            dy: Array, x: Array, boxes: Array, images: Array, *, out: Array, **options: Any
        ) -> None:
            regions = describe(boxes, images, options)
            if x.ndim == 5 and dy.size and out.size:
                self.align_volumes_backward(dy, x, out, regions)
            else:
                self._fill_gradients(dy, [x], [out], {0: regions})

        return forward, backward

    @serves("roi_align_rotated")
    def _rotated(
        self, x: Array, boxes: Array, images: Array, *, out: Array, **options: Any
    ) -> None:
        if x.size and out.size:
            self.align_rotated(x, out, _rotated_regions(boxes, images, options))
        else:
            out.fill(0)

    @serves("roi_align_rotated_backward")
    def _rotated_backward(
        self, dy: Array, x: Array, boxes: Array, images: Array, *, out: Array, **options: Any
    ) -> None:
        if dy.size and out.size:
            self.align_rotated_backward(dy, out, _rotated_regions(boxes, images, options))
        else:
            out.fill(0)

    @serves("multiscale_roi_align")
    def _pyramid(
        self, levels: list[Array], boxes: Array, images: Array, *, out: Array, **options: Any
    ) -> None:
        if out.size:
            serving = self._serving_levels(boxes, images, options)
            self.pool([levels[number] for number in serving], out, list(serving.values()))

    @serves("multiscale_roi_align_backward")
    def _pyramid_backward(
        self, dy: Array, levels: Any, boxes: Array, images: Array, *, out: Any, **options: Any
    ) -> None:
        self._fill_gradients(dy, levels, out, self._serving_levels(boxes, images, options))

    def _serving_levels(
        self, boxes: Array, images: Array, options: Arguments
    ) -> dict[int, Regions]:
        """Return the regions of the first map of each scale, by that map's number."""
        fill = 0.0 if options["mode"] == "max" else None
        scales = options["spatial_scales"]
        distinct = list(dict.fromkeys(scales))
        levels = self.assign_levels(boxes, _area_limits(distinct, options))
        return {
            scales.index(scale): _regions(boxes, images, level, scale, True, fill, options)
            for level, scale in zip(levels, distinct, strict=True)
        }

    def _fill_gradients(
        self, dy: Array, maps: Any, gradients: Any, serving: dict[int, Regions]
    ) -> None:
        used = [number for number in serving if dy.size and gradients[number].size]
        for number, dx in enumerate(gradients):
            if number not in used:
                dx.fill(0)
        if used:
            self.pool_backward(
                dy, *([each[n] for n in used] for each in (maps, gradients, serving))
            )


def _regions(
    boxes: Array,
    images: Array,
    level: Any,
    scale: float | tuple[float, ...],
    interpolates: bool,
    fill: float | None,
    options: Arguments,
) -> Regions:
    if interpolates:
        ratios = tuple([ratio or 0 for ratio in options["sampling_ratio"]])
        adjusted = options["aligned"]
    else:
        ratios, adjusted = None, options["inclusive"]
    x_first, channels_last = options["box_format"] == "xyxy", options["channels_last"]
    scales = scale if isinstance(scale, tuple) else (scale,) * len(options["output_size"])
    return Regions(boxes, images, level, scales, x_first, ratios, adjusted, fill, channels_last)


def _rotated_regions(boxes: Array, images: Array, options: Arguments) -> Regions:
    implied = options | {"aligned": True, "box_format": "xyxy"}
    return _regions(boxes, images, None, options["spatial_scale"], True, None, implied)


def _area_limits(scales: list[float], options: Arguments) -> list[float]:
    """Return the areas at which each level after the first takes over. Kernels need no log2."""
    levels = np.array([round(-math.log2(scale)) for scale in scales[1:]])
    with np.errstate(over="ignore"):
        sides = options["canonical_size"] * np.exp2(levels - options["canonical_level"] - _NUDGE)
        return list(map(float, sides * sides))
