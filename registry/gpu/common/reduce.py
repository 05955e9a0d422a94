"""Launching the kernels in which a team of threads owns a line, as in cuda/common/reduce.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.arrays import Array, DType
from ...lowering.common.declarations import Enum, Struct
from ..module import CudaModule
from .launching import SECTOR, WARP, blocks_for, power_of_two_from
from .vectors import VECTOR, vector_width

LARGEST_BLOCK = 512  # As in the header.
_LINES = Struct("common/reduce.cuh", "Lines")
_TILINGS = Enum("common/tiles.cuh", "Tiling")
_SMALLEST_BLOCK = 128
_LONG_LINE = 64  # Elements. A shorter line would leave most of its long tiles empty.
_TILES_IN_A_COLUMN = 3  # To spare a short column the barriers of a team that reaches past a warp.


class Tiling(NamedTuple):
    """A `Tiling` of cuda/common/tiles.cuh, and the elements in its tiles and its vectors."""

    name: str
    size: int
    vector: int

    @property
    def number(self) -> int:
        """The template's argument."""
        return _TILINGS[self.name]


SHORT = Tiling("SHORT", 8, 1)


def long_tiling(row: int, arrays: Sequence[Array]) -> Tiling:
    """Return the longest tiles for arrays that have `row` neighbouring elements at a time."""
    if arrays[0].itemsize == 8:  # Long tiles of doubles would take too many registers.
        return SHORT
    if row % VECTOR:
        return Tiling("LONG", 16, 1)
    is_aligned = vector_width(row, *arrays) == VECTOR
    return Tiling("VECTORS" if is_aligned else "UNALIGNED_VECTORS", 16, VECTOR)


def lines_of(shape: tuple[int, int, int], across: int, along: int, threads: int) -> Any:
    """Return the `Lines` of an `(outer, length, inner)` array, for blocks of `threads`."""
    outer, length, inner = shape
    return _LINES(
        count=outer * inner,
        length=length,
        inner=inner,
        log2_across=across.bit_length() - 1,
        log2_along=along.bit_length() - 1,
        groups=blocks_for(outer * inner, threads // along),
    )


def launch_lines(
    module: CudaModule,
    kernel: str,
    *arguments: Any,
    dtype: DType,
    shape: tuple[int, int, int],
    work: int = 0,
    tiled: Sequence[Array] = (),
) -> None:
    """Launch a kernel whose template takes a dtype and a Tiling.

    Teams do not depend on the number of lines, and so neither do a line's bits.

    Args:
        module: Where the kernel is.
        kernel: Its name.
        arguments: All but the last, which is the `Lines`.
        dtype: The template's first argument.
        shape: The `(outer, length, inner)` array whose lines the teams own.
        work: Teams are sized for this many elements, if that is more than their line has.
        tiled: The arrays of that shape, if the kernel has the registers for long tiles of them.
    """
    _, length, inner = shape
    work, across = max(work, length), power_of_two_from(min(inner, WARP))
    is_long = tiled and length >= _LONG_LINE
    tiling = long_tiling(length if inner == 1 else 1, tiled) if is_long else SHORT
    per_thread = tiling.size * (_TILES_IN_A_COLUMN if across > 1 else 1)
    wanted = max(blocks_for(work, per_thread), min(work, SECTOR // (across * tiling.vector)))
    along = power_of_two_from(min(wanted, LARGEST_BLOCK // across))
    threads = max(across * along, _SMALLEST_BLOCK)
    lines = lines_of(shape, across, along, threads)
    template = dtype, tiling.number
    module.launch(
        kernel, *arguments, lines, template=template, blocks=lines.groups, threads=threads
    )
