"""The GPU's primitives for `grid_sample`."""

import math
from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Enum, Struct
from ...lowering.sampling.grid_sample import GridOptions, GridSample
from ...ops.common.layout import split_shape
from ..common.division import denominator
from ..common.launching import backend, float_number, index_dtype, scratch_limit
from ..common.vectors import VECTOR, vector_width
from ..module import CudaModule
from .scatter import Scatter
from .teams import teams_for

_module = CudaModule(SOURCES / "sampling/grid_sample.cu")
_AXIS = Struct("sampling/grid_sample.cu", "GridAxis")
_GRID = Struct("sampling/grid_sample.cu", "Grid")
_PADDINGS = Enum("sampling/grid_sample.cu", "GridPadding")
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC_MARGIN = 3.0  # Pixels beyond the map, from where on every tap is padding.


def _axis(size: int, options: GridOptions) -> Any:
    margin = _CUBIC_MARGIN if options.mode == "cubic" else 0.0
    scale, centre = (size - options.align_corners) / 2, (size - 1) / 2
    return _AXIS(size=size, scale=scale, centre=centre, low=0 - margin, high=size - 1 + margin)


def _grid(x: Array, grid: Array, options: GridOptions) -> Any:
    _, channels, sizes = split_shape(x.shape, options.channels_last)
    return _GRID(
        type=float_number(grid.dtype),
        padding=_PADDINGS[options.padding_mode.upper()],
        align_corners=options.align_corners,
        channels=channels,
        channels_last=options.channels_last,
        pixels=math.prod(sizes),
        points=denominator(math.prod(grid.shape[1:-1])),
        axes=tuple(_axis(size, options) for size in (*sizes, 1)[:3]),
    )


def _launch_teams(
    kernel: str, arrays: tuple[Array, ...], x: Array, y: Array, grid: Array, options: GridOptions
) -> None:
    job, rank, last = _grid(x, grid, options), grid.shape[-1], options.channels_last
    teams, blocks = teams_for(grid.size // rank, job.channels, last, sums=kernel != "sample_grid")
    packed = last and vector_width(job.channels, x, y) == VECTOR
    template = x.dtype, index_dtype(x.size, y.size), rank, _TAPS[options.mode], packed
    _module.launch(kernel, *arrays, job, teams, template=template, blocks=blocks)


def _scatter(dy: Array, grid: Array, dx: Array, options: GridOptions, limit: int) -> None:
    job, rank, taps = _grid(dx, grid, options), grid.shape[-1], _TAPS[options.mode]
    last = options.channels_last

    def line_up(*arguments: Any, template: tuple[Any, ...], blocks: int) -> None:
        template = (*template, rank, taps)
        _module.launch("line_up_grid", grid, job, *arguments, template=template, blocks=blocks)

    reach = 2 if options.mode == "linear" else 1  # Each cubic tap is a point of its own.
    scatter = Scatter(
        [split_shape(dx.shape, last)[2]], job.channels, channels_last=last, taps=reach
    )
    points = grid.size // rank * (taps // reach) ** rank
    scatter.run(line_up, points, dy, 1 if last else job.points.value, dx, limit=limit)


class _GridSample(GridSample):
    def sample(self, x: Array, grid: Array, y: Array, options: GridOptions) -> None:
        _launch_teams("sample_grid", (x, grid, y), x, y, grid, options)

    def sample_backward(
        self, dy: Array, x: Array, grid: Array, dx: Array, dgrid: Array, options: GridOptions
    ) -> None:
        if dgrid is not None:
            _launch_teams("grid_gradient", (dy, x, grid, dgrid), x, dy, grid, options)
        if dx is not None:
            _scatter(dy, grid, dx, options, scratch_limit(dy, x, grid, dx, dgrid))


_GridSample().bind(backend)
