"""The region ops on spatial chunks.

Boxes that read the same chunks are a group. The op runs on the window that a group reads, with the
boxes moved to match. Where a box passes the map's edge, its window ends at that edge too.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...core.arrays import Array, DType
from ...core.definition import Arguments, Definition
from ...core.op import Op
from ...ops.common.boxes import column_scales
from ...ops.roi.levels import each_level
from .calls import LazyCall
from .chunks import is_lazy
from .rows import Group, checked_regions, groups_of, in_order
from .tiles import cuts_of, spatial_of, window_of

_ALIGNS = {"average": ops.roi_average_align._definition, "max": ops.roi_max_align._definition}
_POOLS = (ops.roi_average_pool._definition, ops.roi_max_pool._definition)
_ROTATED, _PYRAMID = ops.roi_align_rotated._definition, ops.multiscale_roi_align._definition


class _Boxes(NamedTuple):
    """Boxes in a map's pixels.

    Attributes:
        rows: As the op takes them with a `spatial_scale` of 1, in float64.
        axes: Has a 1 for each spatial axis and each column that is a position along it.
        first: For each box and axis, the first pixel that it reads, if the map had no edge.
        last: Likewise.
    """

    rows: Array
    axes: Array
    first: Array
    last: Array


def serves(definition: Definition) -> bool:
    """Tell the built-in region ops."""
    return definition in (*_ALIGNS.values(), *_POOLS, _ROTATED, _PYRAMID)


def run(call: LazyCall) -> Any:
    """Run the op once for each group of boxes."""
    regions, options = checked_regions(call), call.checked.options
    boxes, images = regions["boxes"].astype(np.float64), regions["batch_indices"]
    images = np.zeros(len(boxes), np.int64) if images is None else images.astype(np.int64)
    numbers = np.arange(len(boxes))
    groups: list[Group] = []
    if call.definition is _PYRAMID:
        op = call.op._pinned_alike(_ALIGNS[options["mode"]])
        levels = [call.as_array("levels", level) for level in call.named["levels"]]
        each = zip(levels, each_level(boxes, images, options), strict=True)
        for x, (chosen, own, settings) in each:
            groups += _groups(call, op, x, numbers[chosen], *own, settings)
    else:
        groups += _groups(call, call.op, call.named["x"], numbers, boxes, images, options)
    if not groups:
        spec = call.checked.outputs
        empty = np.empty_like(call.like, spec.dtype, shape=spec.shape)
        groups = [(numbers, call.graph.constant(empty))]
    return in_order(call, groups)


def _groups(
    call: LazyCall,
    op: Op[..., Any],
    x: Any,
    numbers: Array,
    boxes: Array,
    images: Array,
    options: Arguments,
) -> Iterator[Group]:
    if not len(boxes):
        return
    placed, sizes = _placed(op._definition, boxes, options), np.array(spatial_of(call, x.shape))
    first, last = (np.maximum(np.minimum(a, sizes - 1), 0).astype(np.int64) for a in placed[2:])
    batch = x.chunks[0] if is_lazy(x) else call.batch
    keys = [np.searchsorted(np.cumsum(batch), images, side="right")]
    for axis, cuts in enumerate(cuts_of(call, x)):
        keys += [np.searchsorted(cuts, ends[:, axis], side="right") for ends in (first, last)]
    settings = {name: options[name] for name in op._definition.options if name in options}
    crop = partial(_crop, op, settings | {"spatial_scale": 1.0}, call.checked.outputs.dtype)
    for own in groups_of(np.stack(keys, axis=1)):
        start, stop = first[own].min(axis=0), np.minimum(last[own].max(axis=0) + 1, sizes)
        samples = range(images[own].min(), images[own].max() + 1)
        spatial = list(map(range, start.tolist(), stop.tolist()))
        window = call.graph.window(x, window_of(call, x, samples, spatial))
        moved = placed.rows[own] - start @ placed.axes, images[own] - samples.start
        yield numbers[own], call.graph.add("boxes", partial(crop, *moved), window)


def _crop(
    op: Op[..., Any], options: Arguments, dtype: DType, boxes: Array, images: Array, x: Array
) -> Array:
    regions = (np.asarray(array, like=x) for array in (boxes, images))
    return op(x.astype(dtype, copy=False), *regions, **options)


# What each kind of box reads


def _placed(definition: Definition, boxes: Array, options: Arguments) -> _Boxes:
    if definition is _ROTATED:
        return _rotated(boxes, options["spatial_scale"])
    rows = boxes * column_scales(options["spatial_scale"], options["box_format"])
    order = np.eye(boxes.shape[1] // 2)[:: -1 if options["box_format"] == "xyxy" else 1]
    if definition in _POOLS:
        rows = np.trunc(rows) + np.trunc(2 * (rows - np.trunc(rows)))  # Halves go away from 0.
    start, end = (half @ order for half in np.hsplit(rows, 2))
    if definition in _POOLS:
        first, last = start, np.maximum(end + options["inclusive"] - 1, start)
    else:
        first, last = _sampled(start, end, options)
    return _Boxes(rows, np.hstack([order, order]), first, last)


def _sampled(start: Array, end: Array, options: Arguments) -> tuple[Array, Array]:
    """Return the first and last pixels that align interpolates between."""
    side = end - start if options["aligned"] else np.maximum(end - start, 1)
    start, bins = start - 0.5 * options["aligned"], np.array(options["output_size"])
    ratios = np.array([ratio or 0 for ratio in options["sampling_ratio"]])
    half_cell = side / bins / np.where(ratios, ratios, np.maximum(np.ceil(side / bins), 1)) / 2
    low, high = np.sort([start + half_cell, start + side - half_cell], axis=0)
    return np.floor(low), np.ceil(high)


def _rotated(boxes: Array, scale: float) -> _Boxes:
    rows = boxes * (*[scale] * 4, 1)
    angles = np.radians(np.fmod(rows[:, 4:], 360))
    centres, sides = rows[:, 1::-1] - 0.5, np.abs(rows[:, 3:1:-1])
    reach = (sides * np.abs(np.cos(angles)) + sides[:, ::-1] * np.abs(np.sin(angles))) / 2
    axes = np.eye(2, 5)[::-1]
    return _Boxes(rows, axes, np.floor(centres - reach), np.ceil(centres + reach))
