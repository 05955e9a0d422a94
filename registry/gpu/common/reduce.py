"""Launching the kernels in which a team of threads owns a line, as in cuda/common/reduce.cuh."""

from typing import Any

from ...core.arrays import DType
from ...lowering.common.declarations import Struct
from ..module import CudaModule
from .launching import BLOCK, WARP, blocks_for

LARGEST_BLOCK = 512  # As in the header.
_LINES = Struct("common/reduce.cuh", "Lines")
_PER_THREAD = 8  # Elements of a line: enough to outweigh a thread's part in the team's reductions.
_SECTOR = 8  # Neighbouring threads whose floats fill the least that a load fetches.


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def launch_lines(
    module: CudaModule,
    kernel: str,
    *arguments: Any,
    dtype: DType,
    shape: tuple[int, int, int],
    work: int = 0,
) -> None:
    """Launch a kernel whose last parameter is the `Lines` of an `(outer, length, inner)` array.

    Teams are sized for their line or, if that is more, for `work` elements.
    """
    outer, length, inner = shape
    work, across = max(work, length), min(_power_of_two_from(inner), WARP)
    wanted = max(blocks_for(work, _PER_THREAD), min(work, _SECTOR // across))
    along = min(_power_of_two_from(wanted), LARGEST_BLOCK // across)
    threads = max(across * along, BLOCK)
    lines = _LINES(count=outer * inner, length=length, inner=inner, across=across, along=along)
    module.launch(
        kernel,
        *(*arguments, lines),
        template=(dtype,),
        blocks=blocks_for(outer * inner, threads // along),
        threads=threads,
    )
