"""The GPU's primitive for resizing and adaptive pooling.

One small launch fills a call's tables on the card, so that nothing is uploaded. Where a result has
few terms, one more does all the axes together. Otherwise each axis has a pass of its own.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.common.scalings import Table
from ..lowering.resizing import Resampling, Resizing, Shape
from .common.division import denominator
from .common.launching import (
    BLOCK,
    SECTOR,
    WARP,
    backend,
    blocks_for,
    index_dtype,
    power_of_two_from,
)
from .module import CudaModule

_module = CudaModule(SOURCES / "resizing.cu")
_PLACED_TABLE, _AXIS, _GATHER = (
    Struct("resizing.cu", n) for n in ("PlacedTable", "Axis", "Gather")
)
_MOST_AXES = 3
_FEW_TERMS = 36  # Of a result. Up to here, passes would cost more in memory traffic than they save.
_SHORT_RUN = 40  # Taps that one thread adds up alone.
_TAPS_PER_SHARER = 8
_COPIES = 4  # Planes or channels for which a thread reads the tables once.


class _Tables(NamedTuple):
    """Tables on the card, with the `PlacedTable` of each."""

    runs: Array
    weights: Array
    placed: dict[Table, Any]


def _fill(tables: Sequence[Table], beside: Array, longest: int) -> _Tables:
    """`longest` is the size of the call's largest array."""
    placed, rows, count = {}, 0, 0
    for table in dict.fromkeys(tables):
        placed[table] = _PLACED_TABLE(table=table, first_run=rows, first_weight=count)
        rows, count = rows + table.rows, count + table.rows * table.pitch
    runs = scratch(beside, (rows, 2), index_dtype(longest, count))
    weights = scratch(beside, count, arithmetic_dtype(beside.dtype))
    absent = _PLACED_TABLE(table=tables[0], first_run=rows, first_weight=count)
    _module.launch(
        "fill_tables",
        *(runs, weights, count, *placed.values(), *[absent] * (_MOST_AXES - len(placed))),
        template=(weights.dtype, runs.dtype),
        blocks=blocks_for(count),
    )
    return _Tables(runs, weights, placed)


def _passes(plan: Resampling, itemsize: int) -> list[Resampling]:
    """Return a map for each axis; or the whole one, if that is quicker or they need much room."""
    pitches = [sections[0].pitch for sections in plan.sections]
    passes, shape = [], list(plan.source)
    for axis in plan.order:
        planes, channels = math.prod(shape[: axis + 1]), math.prod(shape[axis + 2 :])
        sides = [(planes, side[axis + 1], channels) for side in (plan.source, plan.target)]
        passes.append(Resampling(sides[0], sides[1], (plan.sections[axis],), (0,)))
        shape[axis + 1] = plan.target[axis + 1]
    between = sum(math.prod(one.target) for one in passes[:-1]) * max(itemsize, 4)
    too_large = between > (math.prod(plan.source) + math.prod(plan.target)) * itemsize
    together = math.prod(pitches) <= _FEW_TERMS or (too_large and max(pitches) <= _SHORT_RUN)
    return [plan] if together else passes


def _describe(plan: Resampling, placed: Sequence[Any], copies: int, by_channel: bool) -> Any:
    """Return the `Gather` that fills the rows of these tables, one for each axis."""

    def step(shape: Shape, axis: int) -> int:
        return math.prod(shape[axis + 1 :])

    axes, start = [], 0
    for number, (table, first_run, first_weight) in enumerate(placed, 1):
        steps = {"source_step": step(plan.source, number), "target_step": step(plan.target, number)}
        place = {"first_run": first_run, "first_weight": first_weight, "pitch": table.pitch}
        axes.append(_AXIS(rows=denominator(table.rows), **place, **steps))
        start += (table.first_row - plan.sections[number - 1][0].first_row) * steps["target_step"]
    copied = len(plan.source) - 1 if by_channel else 0
    gap = blocks_for(plan.source[copied], copies)
    planes, channels = (plan.source[0], gap) if by_channel else (gap, plan.source[-1])
    return _GATHER(
        count=planes * math.prod(own.table.rows for own in placed) * channels,
        channels=denominator(channels),
        source_plane=step(plan.source, 0),
        target_plane=step(plan.target, 0),
        target_start=start,
        by_channel=int(by_channel),
        copy_gap=gap,
        copy_limit=plan.source[copied],
        source_copy=gap * step(plan.source, copied),
        target_copy=gap * step(plan.target, copied),
        axes=(*axes, *[axes[0]] * (_MOST_AXES - len(axes))),
    )


def _gather(
    source: Array, target: Array, plan: Resampling, section: Sequence[Table], tables: _Tables
) -> None:
    placed = [tables.placed[table] for table in section]
    arrays = source, target, tables.runs, tables.weights
    types = source.dtype, target.dtype, tables.runs.dtype
    planes, channels, pitch = plan.source[0], plan.source[-1], section[0].pitch
    if pitch > _SHORT_RUN:
        gather = _describe(plan, placed, 1, False)
        most = BLOCK // min(power_of_two_from(channels), WARP)
        sharers = min(power_of_two_from(pitch // _TAPS_PER_SHARER), most)
        _module.launch(
            "gather_long_runs",
            *(*arrays, gather, sharers.bit_length() - 1),
            template=types,
            blocks=blocks_for(gather.count * sharers),
        )
        return
    by_channel = channels >= _COPIES * SECTOR or planes < min(channels, _COPIES - 1)
    copies = _COPIES if (channels if by_channel else planes) >= _COPIES - 1 else 1
    gather = _describe(plan, placed, copies, by_channel)
    _module.launch(
        "gather_short_runs",
        *(*arrays, gather),
        template=(*types, len(section), copies),
        blocks=blocks_for(gather.count),
    )


class _Resizing(Resizing):
    def resample(self, source: Array, target: Array, plan: Resampling) -> None:
        passes, longest = _passes(plan, source.itemsize), max(source.size, target.size)
        every = [table for sections in plan.sections for table in sections]
        whole = _fill(every, source, longest) if len(every) == len(plan.sections) else None
        between = arithmetic_dtype(source.dtype)
        for one in passes:
            made = target if one is passes[-1] else scratch(target, one.target, between)
            for section in itertools.product(*one.sections):
                _gather(source, made, one, section, whole or _fill(section, target, longest))
            source = made


primitives = _Resizing()
primitives.bind(backend)
