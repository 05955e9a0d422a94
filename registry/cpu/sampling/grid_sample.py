"""The CPU's primitives for `grid_sample`."""

from ...core.arrays import Array
from ...lowering.sampling.grid_sample import GridOptions, GridSample
from ..builds import backend, kernels
from ..threads import threads_for
from .coordinates import readable, writable

# As pyx/sampling/taps.pxd numbers them.
_FILTERS = {"nearest": 1, "linear": 2, "cubic": 4}
_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


def _settings(options: GridOptions) -> tuple[int, int, bool, bool]:
    mode, padding_mode, align_corners, channels_last = options
    return _FILTERS[mode], _PADDINGS[padding_mode], align_corners, channels_last


class _GridSample(GridSample):
    def sample(self, x: Array, grid: Array, y: Array, options: GridOptions) -> None:
        threads = threads_for(4 * (y.size + grid.size))
        kernels[x.dtype].grid_sample(x, readable(grid, x), y, *_settings(options), threads)

    def sample_backward(
        self, dy: Array, x: Array, grid: Array, dx: Array, dgrid: Array, options: GridOptions
    ) -> None:
        threads = threads_for(8 * (dy.size + grid.size) + (0 if dx is None else dx.size))
        with writable(dgrid, x) as gradient:
            kernels[x.dtype].grid_sample_backward(
                dy, x, readable(grid, x), dx, gradient, *_settings(options), threads
            )


_GridSample().bind(backend)
