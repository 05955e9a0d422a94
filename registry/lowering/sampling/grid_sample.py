"""Sampling at a grid of points."""

from abc import abstractmethod
from typing import Any, NamedTuple

from ...core.arrays import Array
from ..common.binding import Lowering, serves


class GridOptions(NamedTuple):
    """The options of `grid_sample`."""

    mode: str
    padding_mode: str
    align_corners: bool
    channels_last: bool


class GridSample(Lowering):
    """The op's kernels. `grid` and its gradient have any floating-point dtype."""

    @abstractmethod
    def sample(self, x: Array, grid: Array, y: Array, options: GridOptions) -> None:
        """Fill `y`."""

    @abstractmethod
    def sample_backward(
        self, dy: Array, x: Array, grid: Array, dx: Array, dgrid: Array, options: GridOptions
    ) -> None:
        """Fill `dx` and `dgrid`, of which one may be None. No array is empty."""

    @serves("grid_sample")
    def _grid_sample(self, x: Array, grid: Array, *, out: Array, **options: Any) -> None:
        if out.size:
            self.sample(x, grid, out, GridOptions(**options))

    @serves("grid_sample_backward")
    def _grid_sample_backward(
        self, dy: Array, x: Array, grid: Array, *, out: Any, wrt: Any, **options: Any
    ) -> None:
        dx, dgrid = out
        wanted = [gradient for gradient in out if gradient is not None]
        if wanted and dy.size:
            self.sample_backward(dy, x, grid, dx, dgrid, GridOptions(**options))
            return
        for gradient in wanted:
            gradient.fill(0)
