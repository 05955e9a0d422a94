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
_FEW_TERMS, _FEW_TAPS = 16, 4  # Of a result, and on an axis, that a thread keeps in registers.
_SHORT_RUN = 40  # Taps that one thread adds up alone.
_MOST_TERMS = 64  # Of a result. With more, there are too few threads unless axes go one by one.
_TAPS_PER_SHARER = 16
_COPIES_TOGETHER, _COPIES_IN_TURN = 4, 32  # For which a thread reads the tables once.
_ENOUGH_THREADS = 2**17  # To keep the largest cards' memory busy.
_ROUND_TRIP = 10  # Storing an element between passes and loading it takes as long as so many terms.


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


def _pitches(plan: Resampling) -> list[int]:
    return [sections[0].pitch for sections in plan.sections]


def _cost(plan: Resampling) -> int:
    """Return the time of a map's one launch, in terms. Each result costs two more."""
    return math.prod(plan.target) * (math.prod(_pitches(plan)) + 2)


def _passes(plan: Resampling, itemsize: int) -> list[Resampling]:
    """Return a map for each axis; or the whole one, if that is quicker or they need much room."""
    passes, shape = [], list(plan.source)
    for axis in plan.order:
        planes, channels = math.prod(shape[: axis + 1]), math.prod(shape[axis + 2 :])
        sides = [(planes, side[axis + 1], channels) for side in (plan.source, plan.target)]
        passes.append(Resampling(sides[0], sides[1], (plan.sections[axis],), (0,)))
        shape[axis + 1] = plan.target[axis + 1]
    between = sum(math.prod(one.target) for one in passes[:-1])
    too_large = between * max(itemsize, 4) > sum(map(math.prod, plan[:2])) * itemsize
    apart = sum(map(_cost, passes)) + _ROUND_TRIP * between
    # One launch may do half as much again, since each launch has a cost of its own.
    quicker = math.prod(_pitches(plan)) <= _MOST_TERMS and 2 * _cost(plan) <= 3 * apart
    return [plan] if (quicker or too_large) and max(_pitches(plan)) <= _SHORT_RUN else passes


class _Copies(NamedTuple):
    """The planes or channels that one thread owns: every `gap`th along `axis`."""

    axis: int
    gap: int


def _copies(shape: Shape, most: int) -> _Copies:
    """Give each thread up to `most`, and leave neighbouring threads whole sectors of channels."""
    planes, channels = shape[0], shape[-1]
    unit = SECTOR if channels > _COPIES_TOGETHER else 1
    if planes >= min(most, blocks_for(channels, unit)):
        return _Copies(0, blocks_for(planes, most))
    return _Copies(len(shape) - 1, min(blocks_for(channels, most * unit) * unit, channels))


def _describe(plan: Resampling, placed: Sequence[Any], copies: _Copies) -> Any:
    """Return the `Gather` that fills the rows of these tables, one for each axis."""

    def step(shape: Shape, axis: int) -> int:
        return math.prod(shape[axis + 1 :])

    axes, start = [], 0
    for number, (table, first_run, first_weight) in enumerate(placed, 1):
        steps = {"source_step": step(plan.source, number), "target_step": step(plan.target, number)}
        place = {"first_run": first_run, "first_weight": first_weight, "pitch": table.pitch}
        axes.append(_AXIS(rows=denominator(table.rows), **place, **steps))
        start += (table.first_row - plan.sections[number - 1][0].first_row) * steps["target_step"]
    copied, gap = copies
    planes, channels = (plan.source[0], gap) if copied else (gap, plan.source[-1])
    return _GATHER(
        count=planes * math.prod(own.table.rows for own in placed) * channels,
        channels=denominator(channels),
        source_plane=step(plan.source, 0),
        target_plane=step(plan.target, 0),
        target_start=start,
        by_channel=int(copied > 0),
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
    pitch, rank = max(_pitches(plan)), len(section)
    if pitch > _SHORT_RUN:
        gather = _describe(plan, placed, _Copies(0, plan.source[0]))
        most = BLOCK // min(power_of_two_from(plan.source[-1]), WARP)
        sharers = min(power_of_two_from(pitch // _TAPS_PER_SHARER), most)
        _module.launch(
            "gather_long_runs",
            *(*arrays, gather, sharers.bit_length() - 1),
            template=types,
            blocks=blocks_for(gather.count * sharers),
        )
        return
    if (size := power_of_two_from(pitch)) <= _FEW_TAPS and size**rank <= _FEW_TERMS:
        most = min(blocks_for(target.size, _ENOUGH_THREADS), _COPIES_IN_TURN)
        kernel, copies = "gather_few_terms", _copies(plan.source, max(most, 2))
    else:
        kernel, copies = "gather_short_runs", _copies(plan.source, _COPIES_TOGETHER)
        size = _COPIES_TOGETHER if copies.gap < plan.source[copies.axis] else 1
    gather = _describe(plan, placed, copies)
    template = *types, rank, size
    _module.launch(kernel, *arrays, gather, template=template, blocks=blocks_for(gather.count))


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
